/* The CUDA runtime wheel ships driver_types.h without this header, which it includes. */
#define __host__
#define __device__
#define __device_builtin__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
