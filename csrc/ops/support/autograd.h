// One autograd Function for every operator. It is given a struct with:
//   forward   computes the results; an operator's is its own call below autograd
//   saved     takes the results and then the arguments, and returns a tuple of what the backward needs
//   backward  takes a Backprop and then that tuple's elements, and returns the gradients of the leading arguments
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include "ops/support/call.h"

namespace torchops {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

inline Tensor only_if(bool wanted, const Tensor& t) { return wanted ? t : Tensor(); }

struct Backprop {
  c10::function_ref<bool(size_t)> wants;  // by a tensor's number. An optional one that was not given has none
  variable_list gradients;                // of the results. They are strided, and at least one is defined

  const Tensor& operator[](size_t result) const { return gradients[result]; }
};

// `gather` and `embedding` can hand back sparse gradients. Returns whether any is defined.
inline bool make_strided(variable_list& gradients) {
  for (Tensor& g : gradients) g = !g.defined() || g.layout() == at::kStrided ? g : g.to_dense();
  return std::any_of(gradients.begin(), gradients.end(), [](const Tensor& g) { return g.defined(); });
}

// An operand's sizes and the strides that its gradient will have, kept in place of the operand.
struct Geometry {
  SizeVector sizes, strides;
};

inline Geometry geometry_of(const Tensor& t) { return {t.sym_sizes().vec(), dense_strides(t)}; }

// Keeps values in a context, and gives them back in the same order. Compiled autograd needs each under its own key.
class SavedValues {
 public:
  explicit SavedValues(AutogradContext* context) : context_(context) {}

  template <class T>
  void put(const T& value) {
    if constexpr (std::is_same_v<T, Tensor>) {
      tensors_.push_back(value);
    } else if constexpr (std::is_same_v<T, Geometry>) {
      SizeVector both = value.sizes;
      both.insert(both.end(), value.strides.begin(), value.strides.end());
      next() = Sizes(both);
    } else {
      next() = value;
    }
  }

  template <class T>
  T take() {
    if constexpr (std::is_same_v<T, Tensor>) {
      return tensors_[taken_++];
    } else if constexpr (std::is_same_v<T, Geometry>) {
      const SizeVector both = take<SizeVector>();
      const auto middle = both.begin() + static_cast<std::ptrdiff_t>(both.size() / 2);
      return {{both.begin(), middle}, {middle, both.end()}};
    } else if constexpr (std::is_same_v<T, SizeVector>) {
      return next().toSymIntVector();
    } else {
      return next().template to<T>();
    }
  }

  void save_tensors() { context_->save_for_backward(std::move(tensors_)); }

  // Sharding libraries free a tensor's memory, and must have restored it by now.
  void load_tensors() {
    tensors_ = context_->get_saved_variables();
    for (const Tensor& t : tensors_) {
      TORCH_CHECK(!t.defined() || is_backed(t), "torchops: the memory of a tensor ", t.sym_sizes(),
                  " that was saved for the backward has been freed by an inplace operation on its storage");
    }
  }

 private:
  c10::IValue& next() { return context_->saved_data[std::string(1, key_++)]; }

  AutogradContext* context_;
  variable_list tensors_;
  size_t taken_ = 0;
  char key_ = 'a';
};

template <class Result>
variable_list as_list(const Result& result) {
  if constexpr (std::is_same_v<Result, Tensor>) {
    return {result};
  } else if constexpr (std::is_same_v<Result, variable_list>) {
    return result;
  } else {
    return std::apply([](const auto&... each) { return variable_list{each...}; }, result);
  }
}

template <class Op, class Saving = decltype(Op::saved)>
struct Differentiated;

// Every rank has to join a collective's backward, so there a missing gradient becomes zeros. Elsewhere zeros would turn
// an infinite operand into NaN, and None into zeros.
struct Collective {};

// Autograd shows a node by its type's name, which it demangles at every backward, so that name is kept short.
template <class Op>
struct BackwardOf : torch::autograd::Function<BackwardOf<Op>>, Differentiated<Op> {};

template <class Op, class... Saved, class Result, class... Args>
struct Differentiated<Op, std::tuple<Saved...>(const Result&, Args...)> {
  static variable_list forward(AutogradContext* context, Args... args) {
    Result result;
    if constexpr (std::is_null_pointer_v<decltype(Op::forward)>) {
      result = call_below_autograd<Op>(args...);
    } else {
      result = Op::forward(args...);
    }
    variable_list results = as_list(result);
    variable_list integers;
    std::copy_if(results.begin(), results.end(), std::back_inserter(integers),
                 [](const Tensor& t) { return !t.is_floating_point() && !t.is_complex(); });
    if (!integers.empty()) context->mark_non_differentiable(integers);
    context->set_materialize_grads(std::is_base_of_v<Collective, Op>);
    SavedValues values(context);
    std::apply([&](const auto&... each) { (values.put(each), ...); }, Op::saved(result, args...));
    values.save_tensors();
    return results;
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    variable_list results;
    if (make_strided(gradients)) {
      const auto wants = [context](size_t tensor) { return context->needs_input_grad(tensor); };
      SavedValues values(context);
      values.load_tensors();
      const std::tuple<Backprop, Saved...> all{Backprop{wants, std::move(gradients)}, values.take<Saved>()...};
      results = as_list(std::apply(Op::backward, all));
    }
    results.resize(sizeof...(Args));
    return results;
  }

  static Result record(Args... args) {
    variable_list results = BackwardOf<Op>::apply(args...);
    if constexpr (std::is_same_v<Result, Tensor>) {
      return results[0];
    } else if constexpr (std::is_same_v<Result, variable_list>) {
      return results;
    } else {
      Result tuple;
      std::apply([next = results.begin()](auto&... each) mutable { ((each = *next++), ...); }, tuple);
      return tuple;
    }
  }
};

template <class Op, class... Args>
auto call_with_autograd(const Args&... args) {
  return Differentiated<Op>::record(args...);
}

}  // namespace torchops
