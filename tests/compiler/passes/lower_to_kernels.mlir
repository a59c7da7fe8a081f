// RUN: --ternq-select-kernels --ternq-lower-to-kernels --target=llvm-cpu --arch=avx2
!w = !ternq.binary<"q1_0", "tile16.v1", [32, 128]>
!codes = tensor<2x1x64xi32>
!scales = tensor<2x1x8xi32>
!x = tensor<4x128xf32>
!rounded = !ternq.int8<tensor<4x128xf32>, 128>
!y = tensor<4x32xf32>
#rotation = {block = 64, signs = "80000000000000000000000000000001", value_heads = 1, key_heads = 1}

// Rotation and rounding are one dispatch, and equal matmuls share one kernel.
// CHECK: hal.executable.source private @[[MATMUL:ternq1_cpu_dot_q1_0_32x128]]
// CHECK: llvm.x86.avx2.pmadd.ub.sw
// CHECK: hal.executable.source private @[[PREPARE:ternq0_rotate_int8_rows_128]]
// CHECK-NOT: hal.executable.source
// CHECK: func.func @main
// CHECK-NOT: "ternq.
// CHECK: %[[X:.+]] = flow.dispatch @[[PREPARE]]::@[[PREPARE]](%arg2,
// CHECK-NEXT: flow.dispatch @[[MATMUL]]::@[[MATMUL]](%[[X]], %arg0, %arg1)
// CHECK-NEXT: flow.dispatch @[[MATMUL]]::@[[MATMUL]](%[[X]], %arg0, %arg1)
// CHECK-NEXT: return
func.func @main(%codes: !codes, %scales: !scales, %x: !x) -> (!y, !y) {
  %w = "ternq.bind"(%codes, %scales) : (!codes, !scales) -> !w
  %rotated = "ternq.rotate"(%x) {rotation = #rotation, inverse = false} : (!x) -> !x
  %rounded = "ternq.quantize"(%rotated) : (!x) -> !rounded
  %first = "ternq.matmul"(%rounded, %w) {precision = "int8"} : (!rounded, !w) -> !y
  %second = "ternq.matmul"(%rounded, %w) {precision = "int8"} : (!rounded, !w) -> !y
  return %first, %second : !y, !y
}
