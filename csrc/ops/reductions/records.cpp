#include "ops/reductions/records.h"

#include <ATen/OpMathType.h>

namespace torchops {
namespace {

using strided::reduce::kMaskLength;

Selective kind_from(int64_t number) {
  TORCH_CHECK(number >= 0 && number <= static_cast<int64_t>(Selective::min), "torchops: unknown reduction ", number);
  return static_cast<Selective>(number);
}

c10::SymInt record_bytes(Selective kind, const Dims& dims) {
  if (kind == Selective::nansum) return (dims.outputs() * dims.length() + 7) / 8;
  // A symbolic length gets room for the widest word, so that no guard depends on it.
  const std::optional<int64_t> length = dims.length().maybe_as_int();
  return dims.outputs() * (length ? strided::reduce::TieFormat(*length).bytes() : 8);
}

// The checks that the three operators share. `t` has the input's dtype.
Dims checked_dims(const char* op, Selective kind, const Tensor& t, Sizes sizes, Sizes layout, at::IntArrayRef dim,
                  bool keepdim, const c10::SymInt& bytes) {
  check_dense(op, "layout", sizes, layout);
  Dims dims(op, dim, sizes, keepdim);
  if (kind != Selective::nansum) dims.check_not_empty(op, dim.empty());
  const at::ScalarType type = t.scalar_type();
  TORCH_CHECK(kind == Selective::nansum ? is_blas_type(type) : engine_type(type) && !t.is_complex(), "torchops.", op,
              ": ", name_of(kind), " keeps no record of ", type);
  const c10::SymInt needed = record_bytes(kind, dims);
  TORCH_CHECK(TORCH_GUARD_OR_TRUE(bytes.sym_ge(needed)), "torchops.", op, ": a record of ", bytes,
              " bytes is too small for an input ", sizes, ", which needs ", needed);
  return dims;
}

Tensor empty_record(const Tensor& x, const c10::SymInt& bytes) {
  return at::empty_symint({bytes}, x.options().dtype(at::kByte));
}

bool record_suffices(Selective kind, const Dims& dims) {
  return kind == Selective::nansum || TORCH_STATICALLY_KNOWN_TRUE(dims.length().sym_le(kMaskLength));
}

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher passes a SymInt by value.

// The result and the record.
struct WithRecord : Operator {
  static constexpr const char* name = "_reduce_with_record";
  static constexpr const char* schema =
      "(Tensor x, int[] dim, bool keepdim, int kind, SymInt[] layout, SymInt record_bytes, ScalarType? dtype) -> "
      "(Tensor, Tensor)";
  static constexpr Autograd autograd = Autograd::none;
  static Pair kernel(const Tensor& x, at::IntArrayRef dim, bool keepdim, int64_t number, Sizes layout,
                     c10::SymInt bytes, OptionalType dtype) {
    const Selective kind = kind_from(number);
    const Dims dims = checked_dims(name, kind, x, x.sym_sizes(), layout, dim, keepdim, bytes);
    const at::ScalarType type = dtype.value_or(x.scalar_type());
    TORCH_CHECK(
        is_blas_type(x.scalar_type()) &&
            (type == x.scalar_type() || (kind == Selective::nansum && type == at::toOpMathType(x.scalar_type()))),
        "torchops.", name, ": ", name_of(kind), " keeps no record from ", x.scalar_type(), " to ", type);
    const Tensor record = empty_record(x, bytes);
    return {kind == Selective::nansum ? sum_kernel(SumKind::nansum, x, dims, dtype, layout, record)
                                      : extremum_kernel(kind, x, dims, layout, record),
            record};
  }
};

// The record alone, for a result that is given.
struct RecordOnly : Operator {
  static constexpr const char* name = "_record";
  static constexpr const char* schema =
      "(Tensor x, Tensor? out, int[] dim, bool keepdim, int kind, SymInt[] layout, SymInt record_bytes) -> Tensor";
  static constexpr Autograd autograd = Autograd::none;
  static Tensor kernel(const Tensor& x, const OptionalTensor& out, at::IntArrayRef dim, bool keepdim, int64_t number,
                       Sizes layout, c10::SymInt bytes) {
    const Selective kind = kind_from(number);
    const Dims dims = checked_dims(name, kind, x, x.sym_sizes(), layout, dim, keepdim, bytes);
    Tensor record = empty_record(x, bytes);
    if (kind == Selective::nansum) {
      run_mark_nans({.dims = dims, .layout = layout, .x = x, .record = record});
    } else {
      TORCH_CHECK(out, "torchops.", name, ": ", name_of(kind), " needs out");
      dims.check_result(name, "out", *out);
      check_alike(name, "out", *out, "x", x);
      run_extremum({.dims = dims, .layout = layout, .x = x, .out = out->contiguous(), .record = record}, 0,
                   selection_of(kind));
    }
    return record;
  }
};

// NOLINTEND(performance-unnecessary-value-param)

// An offloading hook may give a record back from any place in a buffer of its own.
Tensor in_words(const Tensor& record) {
  const bool usable = record.is_meta() || (record.is_contiguous() && alignment(record) >= 8);
  return usable ? record : record.clone(at::MemoryFormat::Contiguous);
}

// dx from the incoming gradient and a record. It is linear in the gradient and constant in the rest.
struct Spread : Operator {
  static constexpr const char* name = "_spread";
  static constexpr const char* schema =
      "(Tensor out_grad, Tensor record, Tensor? x, Tensor? out, SymInt[] sizes, SymInt[] layout, int[] dim, bool "
      "keepdim, int kind) -> Tensor";
  static Tensor kernel(const Tensor& g, const Tensor& record, const OptionalTensor& x, const OptionalTensor& out,
                       Sizes sizes, Sizes layout, at::IntArrayRef dim, bool keepdim, int64_t number) {
    const Selective kind = kind_from(number);
    // Saved-tensor hooks can hand back anything.
    TORCH_CHECK(record.scalar_type() == at::kByte && record.dim() == 1 && record.device() == g.device(), "torchops.",
                name_of(kind), ": its backward needs the record that it saved, a vector of Byte on ", g.device(),
                ", but got ", record.scalar_type(), " ", record.sym_sizes(), " on ", record.device(),
                ". A saved-tensor hook must give back integer tensors unchanged");
    const Dims dims = checked_dims(name, kind, g, sizes, layout, dim, keepdim, record.sym_numel());
    dims.check_result(name, "out_grad", g);
    if (x) {
      check_sizes(name, "x", *x, "the input", sizes);
      check_alike(name, "x", *x, "out_grad", g);
    }
    if (out) {
      dims.check_result(name, "out", *out);
      check_alike(name, "out", *out, "out_grad", g);
    }
    TORCH_CHECK((x && out) || record_suffices(kind, dims), "torchops.", name, ": over more than ", kMaskLength,
                " elements, ", name_of(kind), " needs x and out");
    Tensor dx = at::empty_strided_symint(sizes, layout, g.options());
    run_backward({dims, layout, x.value_or(Tensor()), out ? out->contiguous() : Tensor(), in_words(record), g, dx},
                 selection_of(kind));
    return dx;
  }

  // Each element's share of a gradient of ones.
  static Tensor weights(const Tensor& g, const Tensor& record, const OptionalTensor& x, const OptionalTensor& out,
                        Sizes sizes, Sizes layout, at::IntArrayRef dim, bool keepdim, int64_t number) {
    return call_below_autograd<Spread>(at::ones_symint(g.sym_sizes(), g.options()), record, x, out, sizes, layout, dim,
                                       keepdim, number);
  }

  static Tensor stock(const Tensor& g, const Tensor& record, const OptionalTensor& x, const OptionalTensor& out,
                      Sizes sizes, Sizes layout, at::IntArrayRef dim, bool keepdim, int64_t number) {
    const Tensor shares = weights(g, record, x, out, sizes, layout, dim, keepdim, number);
    return at::where(shares.eq(0), 0, Dims(name, dim, sizes, keepdim).unsqueeze(g)).mul(shares);
  }

  // x and out are inputs so that dx is part of their graph, with a gradient of zero.
  static auto saved(const Tensor& /*dx*/, const Tensor& /*g*/, const Tensor& record, const OptionalTensor& x,
                    const OptionalTensor& out, Sizes sizes, Sizes layout, at::IntArrayRef dim, bool keepdim,
                    int64_t number) {
    return std::tuple(record, x.value_or(Tensor()), out.value_or(Tensor()), Geometry{sizes.vec(), layout.vec()},
                      dim.vec(), keepdim, number);
  }

  static Tensor backward(const Backprop& back, const Tensor& record, const Tensor& x, const Tensor& out,
                         const Geometry& input, const std::vector<int64_t>& dim, bool keepdim, int64_t number) {
    const Tensor g = at::empty_symint(Dims(name, dim, input.sizes, keepdim).result_sizes(), back[0].options());
    const Tensor shares =
        weights(g, record, if_defined(x), if_defined(out), input.sizes, input.strides, dim, keepdim, number);
    return torchops::sum(at::where(shares.eq(0), 0, back[0]).mul(shares), dim, keepdim);
  }
};

// Its second result is the record.
struct SelectiveDerivative {
  static Pair forward(const Tensor& x, Selective kind, at::IntArrayRef dim, bool keepdim, OptionalType dtype) {
    const Dims dims(name_of(kind), dim, x.sym_sizes(), keepdim);
    return call_below_autograd<WithRecord>(x, dim, keepdim, static_cast<int64_t>(kind), Sizes(dense_strides(x)),
                                           record_bytes(kind, dims), dtype);
  }

  static auto saved(const Pair& results, const Tensor& x, Selective kind, at::IntArrayRef dim, bool keepdim,
                    OptionalType /*dtype*/) {
    const auto& [out, record] = results;
    const bool reads_x = !record_suffices(kind, Dims(name_of(kind), dim, x.sym_sizes(), keepdim));
    return std::tuple(record, only_if(reads_x, x), only_if(reads_x, out), geometry_of(x), dim.vec(), keepdim,
                      static_cast<int64_t>(kind), x.scalar_type());
  }

  static Tensor backward(const Backprop& back, const Tensor& record, const Tensor& x, const Tensor& out,
                         const Geometry& input, const std::vector<int64_t>& dim, bool keepdim, int64_t number,
                         at::ScalarType type) {
    return call<Spread>(as_gradient(back[0], type), record, if_defined(x), if_defined(out), Sizes(input.sizes),
                        Sizes(input.strides), at::IntArrayRef(dim), keepdim, number);
  }
};

// The definition, for torch.func and forward AD.
Tensor stock_gradient(Selective kind, const Tensor& x, const Tensor& out, const Tensor& g, const Dims& dims) {
  if (kind == Selective::nansum) return at::where(x.isnan(), 0, dims.unsqueeze(g));
  const Tensor ties = tying(kind, x, dims.unsqueeze(out));
  const Tensor count = ties.sum(dims.list(), /*keepdim=*/true);
  if (!x.is_floating_point())
    return at::where(ties, dims.unsqueeze(g).div(count.clamp_min(1), "trunc"), 0).to(x.dtype());
  const Tensor share = dims.unsqueeze(g).to(at::toOpMathType(x.scalar_type())).div(count.clamp_min(1)).to(x.dtype());
  const Tensor dx = at::where(ties, share, 0);
  return selection_of(kind) == Selection::equal_or_nan ? dx : at::where(count.eq(0), NAN, dx);
}

}  // namespace

Tensor tying(Selective kind, const Tensor& x, const Tensor& result) {
  const Tensor equal = x.eq(result);
  return selection_of(kind) == Selection::equal ? equal : equal.logical_or(x.isnan().logical_and(result.isnan()));
}

Tensor record_selective(Selective kind, const Tensor& x, at::IntArrayRef dim, bool keepdim, OptionalType dtype) {
  return std::get<0>(call_with_autograd<SelectiveDerivative>(x, kind, dim, keepdim, dtype));
}

Tensor selective_gradient(Selective kind, const Tensor& x, const Tensor& out, const Tensor& out_grad,
                          const Dims& dims) {
  if (is_transformed(x, out, out_grad)) return stock_gradient(kind, x, out, out_grad, dims);
  const SizeVector layout = dense_strides(x);
  const at::DimVector dim = dims.list();
  const auto number = static_cast<int64_t>(kind);
  const Tensor record = call_below_autograd<RecordOnly>(x, if_defined(out), at::IntArrayRef(dim), dims.keepdim(),
                                                        number, Sizes(layout), record_bytes(kind, dims));
  return call<Spread>(out_grad, record, OptionalTensor(x), if_defined(out), x.sym_sizes(), Sizes(layout),
                      at::IntArrayRef(dim), dims.keepdim(), number);
}

TORCH_LIBRARY_FRAGMENT(torchops, library) { define<WithRecord, RecordOnly, Spread>(library); }

}  // namespace torchops
