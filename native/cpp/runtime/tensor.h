#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/dims.h"
#include "runtime/dtype.h"
#include "runtime/memory.h"

namespace opweld {

struct Tensor;

// A layout that strides cannot express, such as oneDNN's blocked ones. Only its producer can read it.
struct BlockedLayout {
  virtual ~BlockedLayout() = default;
  virtual void copy(const Tensor& target, const Tensor& source) const = 0;
};

// A view of elements in memory. `dims` is always the shape that the model sees.
struct Tensor {
  DType dtype = DType::none;
  Dims dims;
  Dims strides;  // in elements; may be zero or negative
  char* bytes = nullptr;
  std::shared_ptr<void> storage;                 // null where the memory is the caller's; for an object, the object
  std::shared_ptr<const BlockedLayout> blocked;  // if set, `strides` is unused

  static Tensor empty(DType dtype, const Dims& dims, Lifetime lifetime = Lifetime::request);
  // `order` lists the axes from the outermost in memory to the innermost: {0, 2, 3, 1} is channels-last.
  static Tensor allocate_in_order(DType dtype, const Dims& dims, const Dims& order);
  static Tensor zeros(DType dtype, const Dims& dims, Lifetime lifetime = Lifetime::request);

  explicit operator bool() const { return dtype != DType::none; }
  int rank() const { return dims.size(); }
  int64_t size() const { return dims.product(); }
  int64_t dim(int axis) const { return dims[normalize_axis(axis, rank())]; }

  template <class T>
  T* data() const {
    check(dtype == kDTypeOf<T>, "expected a tensor of ", kDTypeOf<T>, "; got ", dtype);
    return reinterpret_cast<T*>(bytes);
  }
  // The elements of a dense int32 or int64 tensor.
  std::vector<int64_t> to_integers() const;
  Dims to_dims() const;

  bool is_dense() const;
  // Dense once its axes are put in `memory_order()`.
  bool is_compact() const;
  Dims memory_order() const;
  // Whether no other tensor shares the memory, so that a kernel may overwrite it with its output.
  bool is_reusable() const { return storage.use_count() == 1 && is_compact(); }

  Tensor transposed(const Dims& order) const;
  Tensor sliced(int axis, int64_t start, int64_t count, int64_t step = 1) const;
  Tensor broadcast_to(const Dims& shape) const;
  // std::nullopt if the strides do not allow it.
  std::optional<Tensor> try_reshape(const Dims& shape) const;
};

}  // namespace opweld
