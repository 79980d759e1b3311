#include "lookup.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <string>

namespace ml {
namespace {

// Branch-free binary search. Returns the key's index, or keys.size() if it is absent.
size_t find_key(const std::vector<int64_t>& keys, int64_t key) {
  if (keys.empty()) return 0;
  size_t index = 0;
  for (size_t remaining = keys.size(); remaining > 1; remaining -= remaining / 2)
    index += keys[index + remaining / 2] <= key ? remaining / 2 : 0;
  return keys[index] == key ? index : keys.size();
}

// Calls visit(index, element) for each element, until it returns false.
template <class Visit>
bool for_each_element(const opweld_tensor& x, Visit visit) {
  const auto visit_all = [&](auto zero) {
    for (int64_t index = 0; index < x.size; ++index)
      if (!visit(index, static_cast<const decltype(zero)*>(x.data)[index])) return false;
    return true;
  };
  switch (x.dtype) {
    case OPWELD_FLOAT32: return visit_all(float{});
    case OPWELD_FLOAT64: return visit_all(double{});
    case OPWELD_INT16: return visit_all(int16_t{});
    case OPWELD_INT32: return visit_all(int32_t{});
    default: return visit_all(int64_t{});
  }
}

template <class Item>
class LabelEncoder : public Kernel {
 public:
  LabelEncoder(std::vector<int64_t> keys, const std::vector<uint8_t>& values, int32_t dtype)
      : keys_(std::move(keys)), values_(keys_.size() + 1), dtype_(dtype) {
    std::memcpy(values_.data(), values.data(), values_.size() * sizeof(Item));
  }

 private:
  template <class T>
  static int64_t to_key(T element) {
    if constexpr (std::is_integral_v<T>) return element;
    const double canonical = std::isnan(element) ? std::numeric_limits<double>::quiet_NaN() : element + 0.0;
    int64_t bits;
    std::memcpy(&bits, &canonical, sizeof bits);
    return bits;
  }

  int run_request(opweld_call* call) const override {
    const opweld_tensor& x = call->inputs[0];
    auto* y = static_cast<Item*>(call->new_output(call, 0, dtype_, x.rank, x.dims));
    if (!y) return OPWELD_FAILED;
    for_each_element(x, [&](int64_t index, auto element) {
      y[index] = values_[find_key(keys_, to_key(element))];
      return true;
    });
    return OPWELD_OK;
  }

  std::vector<int64_t> keys_;
  std::vector<Item> values_;
  int32_t dtype_;
};

class OneHotEncoder : public Kernel {
 public:
  OneHotEncoder(std::vector<int64_t> keys, std::vector<int64_t> columns, int64_t category_count, bool allows_unknown)
      : keys_(std::move(keys)),
        columns_(std::move(columns)),
        category_count_(category_count),
        allows_unknown_(allows_unknown) {}

 private:
  int run_request(opweld_call* call) const override {
    const opweld_tensor& x = call->inputs[0];
    auto* shape = static_cast<int64_t*>(call->scratch(call, (x.rank + 1) * sizeof(int64_t)));
    if (!shape) return OPWELD_FAILED;
    *std::copy_n(x.dims, x.rank, shape) = category_count_;
    auto* y = static_cast<float*>(call->new_output(call, 0, OPWELD_FLOAT32, x.rank + 1, shape));
    if (!y) return OPWELD_FAILED;
    std::fill_n(y, x.size * category_count_, 0.f);
    const bool encoded = for_each_element(x, [&](int64_t index, auto element) {
      const bool is_in_range = std::is_integral_v<decltype(element)> || std::abs(double(element)) < 0x1p63;
      const size_t position = is_in_range ? find_key(keys_, int64_t(element)) : keys_.size();
      if (position < keys_.size()) {
        y[index * category_count_ + columns_[position]] = 1;
      } else if (!allows_unknown_) {
        call->fail(call,
                   ("the input " + std::to_string(element) + " is not one of cats_int64s, and zeros is 0").c_str());
        return false;
      }
      return true;
    });
    return encoded ? OPWELD_OK : OPWELD_FAILED;
  }

  std::vector<int64_t> keys_, columns_;
  int64_t category_count_;
  bool allows_unknown_;
};

}  // namespace

std::unique_ptr<Kernel> make_label_encoder(std::vector<int64_t> keys, std::vector<uint8_t> values, int item_bytes,
                                           int32_t dtype) {
  if (item_bytes == 2) return std::make_unique<LabelEncoder<uint16_t>>(std::move(keys), values, dtype);
  if (item_bytes == 4) return std::make_unique<LabelEncoder<uint32_t>>(std::move(keys), values, dtype);
  return std::make_unique<LabelEncoder<uint64_t>>(std::move(keys), values, dtype);
}

std::unique_ptr<Kernel> make_one_hot_encoder(std::vector<int64_t> keys, std::vector<int64_t> columns,
                                             int64_t category_count, bool allows_unknown) {
  return std::make_unique<OneHotEncoder>(std::move(keys), std::move(columns), category_count, allows_unknown);
}

}  // namespace ml
