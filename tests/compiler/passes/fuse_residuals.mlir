// RUN: --ternq-fuse-residuals
!w = !ternq.binary<"q1_0", "tile16.v1", [128, 128]>
!codes = tensor<8x1x64xi32>
!scales = tensor<8x1x8xi32>
!x = tensor<4x128xf32>

// CHECK-LABEL: @added
// CHECK: %[[SUM:.+]] = "ternq.matmul"(%arg2, %{{.+}}, %arg3) {precision = "exact"}
// CHECK-NEXT: return %[[SUM]]
func.func @added(%codes: !codes, %scales: !scales, %x: !x, %y: !x) -> !x {
  %w = "ternq.bind"(%codes, %scales) : (!codes, !scales) -> !w
  %z = "ternq.matmul"(%x, %w) {precision = "exact"} : (!x, !w) -> !x
  %sum = stablehlo.add %y, %z : !x
  return %sum : !x
}

// CHECK-LABEL: @also_needed_alone
// CHECK: stablehlo.add
func.func @also_needed_alone(%codes: !codes, %scales: !scales, %x: !x, %y: !x) -> (!x, !x) {
  %w = "ternq.bind"(%codes, %scales) : (!codes, !scales) -> !w
  %z = "ternq.matmul"(%x, %w) {precision = "exact"} : (!x, !w) -> !x
  %sum = stablehlo.add %y, %z : !x
  return %sum, %z : !x, !x
}
