# A small TensileLite config: bf16 in and out, A transposed, with four candidates at two sizes.
BenchmarkProblems:
  - - OperationType: GEMM
      DataType: B
      DestDataType: B
      ComputeDataType: S
      HighPrecisionAccumulate: True
      TransposeA: True
      TransposeB: False
      UseBeta: True
      Batched: True
    - ForkParameters:
        - MatrixInstruction:
            - [16, 16, 16, 1, 1, 2, 2, 2, 2]
            - [16, 16, 16, 1, 1, 4, 4, 2, 2]
        - DepthU: [32, 64]
      BenchmarkFinalParameters:
        - ProblemSizes:
            - Exact: [4096, 64, 1, 4096]
            - Exact: [4096, 2048, 1, 4096]
