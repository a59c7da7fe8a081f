// RUN: --ternq-isolate-unaligned-slices --target=vulkan-spirv --arch=generic

// CHECK: %[[ODD:.+]] = tensor.extract_slice %arg0[0, 3]
// CHECK-NEXT: %[[APART:.+]] = util.optimization_barrier %[[ODD]]
// CHECK-NEXT: %[[ROW:.+]] = tensor.extract_slice %arg0[%arg1, 4]
// CHECK-NEXT: %[[SOURCE:.+]] = util.optimization_barrier %[[ROW]]
// CHECK-NEXT: tensor.insert_slice %[[SOURCE]] into %arg0[0, %arg1]
// CHECK-NEXT: return %[[APART]],
func.func @main(%x: tensor<8x64xf32>, %at: index) -> (tensor<1x32xf32>, tensor<8x64xf32>) {
  %odd = tensor.extract_slice %x[0, 3] [1, 32] [1, 1] : tensor<8x64xf32> to tensor<1x32xf32>
  %row = tensor.extract_slice %x[%at, 4] [1, 32] [1, 1] : tensor<8x64xf32> to tensor<1x32xf32>
  %moved = tensor.insert_slice %row into %x[0, %at] [1, 32] [1, 1] : tensor<1x32xf32> into tensor<8x64xf32>
  return %odd, %moved : tensor<1x32xf32>, tensor<8x64xf32>
}
