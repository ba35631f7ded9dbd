#!/usr/bin/env bash
# Runs the nvcc command that it is given, and fails if ptxas has serialised a wgmma kernel, which then runs far slower.
# ptxas reports that (C7515) as information, and has no flag that makes it an error.
output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output" >&2
case $output in
  *"wgmma.mma_async instructions are serialized"*) exit 1 ;;
esac
exit $status
