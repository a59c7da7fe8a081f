// RUN: --ternq-widen-reductions --target=vulkan-spirv --arch=nvidia

// CHECK: %[[X:.+]] = stablehlo.convert %arg0 : {{.*}} -> tensor<3x128xf32>
// CHECK: %[[PEAK:.+]] = stablehlo.reduce(%[[X]] {{.*}} applies stablehlo.maximum across dimensions = [1]
// CHECK: stablehlo.convert %[[PEAK]] : {{.*}} -> tensor<3xbf16>
func.func @main(%x: tensor<3x128xbf16>, %lowest: tensor<bf16>) -> tensor<3xbf16> {
  %peak = stablehlo.reduce(%x init: %lowest) applies stablehlo.maximum across dimensions = [1]
    : (tensor<3x128xbf16>, tensor<bf16>) -> tensor<3xbf16>
  return %peak : tensor<3xbf16>
}
