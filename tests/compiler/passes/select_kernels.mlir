// RUN: --ternq-select-kernels --target=cuda --arch=sm_90 | SM90
// RUN: --ternq-select-kernels --target=cuda --arch=sm_75 | SM75
// RUN: --ternq-select-kernels --target=llvm-cpu --arch=avx512 | AVX512
// RUN: --ternq-select-kernels --target=vulkan-spirv --arch=generic | GENERIC
!w = !ternq.binary<"q1_0", "tile16.v1", [32, 128]>
!codes = tensor<2x1x64xi32>
!scales = tensor<2x1x8xi32>

// SM90: kernel = "cuda-mma", {{.*}} tiling = {
// SM90: kernel = "cuda-wgmma"
// SM90: kernel = "cuda-mma-float"
// SM75: kernel = "gpu-dot", {{.*}}never timed on such a device
// AVX512: kernel = "cpu-lut"
// AVX512: kernel = "cpu-lut"
// AVX512: kernel = "cpu-float"
// GENERIC: kernel = "gpu-float"
func.func @by_device_batch_and_precision(%codes: !codes, %scales: !scales, %one: tensor<1x128xf32>, %many: tensor<512x128xf32>) {
  %w = "ternq.bind"(%codes, %scales) : (!codes, !scales) -> !w
  %decode = "ternq.matmul"(%one, %w) {precision = "int8"} : (tensor<1x128xf32>, !w) -> tensor<1x32xf32>
  %prefill = "ternq.matmul"(%many, %w) {precision = "int8"} : (tensor<512x128xf32>, !w) -> tensor<512x32xf32>
  %exact = "ternq.matmul"(%one, %w) {precision = "exact"} : (tensor<1x128xf32>, !w) -> tensor<1x32xf32>
  return
}
