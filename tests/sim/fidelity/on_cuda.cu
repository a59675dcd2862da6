#include "fragments.hpp"

namespace nybble::gpu {

void run_on_cuda(Fragments& fragments, DType dtype) {
  const Context context;
  const Stream stream({{DeviceType::kCuda}, context});
  const std::shared_ptr<void> memory = stream.allocate(sizeof(Fragments));
  stream.copy(memory.get(), &fragments, sizeof(Fragments));
  launch(FragmentKernel{static_cast<Fragments*>(memory.get()), dtype}, FragmentKernel::kGrid, stream);
  stream.copy(&fragments, memory.get(), sizeof(Fragments));
  stream.synchronize();
}

}  // namespace nybble::gpu
