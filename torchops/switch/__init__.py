"""The switch, which reroutes torch's own calls to torchops in eager and in compiled code."""
