// RUN: --ternq-raise-stablehlo

// The weights' shape comes from the codes: 3 tiles of 16 rows less 15, and 2 blocks.
// CHECK-LABEL: @matmul
// CHECK: %[[W:.+]] = "ternq.bind"(%arg0, %arg1) {{.*}} -> !ternq.binary<"q1_0", "tile16.v1", [33, 256]>
// CHECK: %[[Y:.+]] = "ternq.matmul"(%arg2, %[[W]]) {precision = "exact"} {{.*}} -> tensor<4x33xf16>
// CHECK: return %[[Y]]
func.func @matmul(%codes: tensor<3x2x64xi32>, %scales: tensor<3x2x8xi32>, %x: tensor<4x256xf32>) -> tensor<4x33xf16> {
  %y = stablehlo.custom_call @ternq.matmul(%codes, %scales, %x)
    {mhlo.backend_config = {format = "q1_0", padding_rows = 15, precision = "exact"}}
    : (tensor<3x2x64xi32>, tensor<3x2x8xi32>, tensor<4x256xf32>) -> tensor<4x33xf16>
  return %y : tensor<4x33xf16>
}

// CHECK-LABEL: @take
// CHECK: %[[W:.+]] = "ternq.bind"(%arg0, %arg1) {{.*}} -> !ternq.ternary<"pq2_0", "tile16.v1", [16, 128]>
// CHECK: "ternq.take"(%[[W]], %arg2)
func.func @take(%codes: tensor<1x1x128xi32>, %scales: tensor<1x1x8xi32>, %ids: tensor<5xi32>) -> tensor<5x128xf32> {
  %rows = stablehlo.custom_call @ternq.take(%codes, %scales, %ids)
    {mhlo.backend_config = {format = "pq2_0", padding_rows = 0}}
    : (tensor<1x1x128xi32>, tensor<1x1x8xi32>, tensor<5xi32>) -> tensor<5x128xf32>
  return %rows : tensor<5x128xf32>
}

// CHECK-LABEL: @other_calls_stay
// CHECK: stablehlo.custom_call @elsewhere
func.func @other_calls_stay(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = stablehlo.custom_call @elsewhere(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}
