#include "queues.hpp"

#include <semaphore>

namespace {
std::binary_semaphore released(0);
}

sycl::queue* test_queue() {
  static auto* queue = new sycl::queue(sycl::cpu_selector_v, sycl::property::queue::in_order());
  return queue;
}

void hold_queue() {
  test_queue()->submit([](sycl::handler& handler) { handler.host_task([] { released.acquire(); }); });
}

void release_queue() { released.release(); }

void wait_for_queue() { test_queue()->wait_and_throw(); }
