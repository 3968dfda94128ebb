from bench.avx2 import hold_torch_to_avx2

hold_torch_to_avx2()  # trained models, and so the figures asserted, vary with torch's rounding
