"""The fixed text of a launcher header: what both vendors share, and each one's calls."""

from dataclasses import dataclass
from string import Template

_TITLE = "/* Written by gemmsmith for $target. It is C99 and C++11, and needs only $library.\n"
_START = """\
#ifndef ${name}_INCLUDED
#define ${name}_INCLUDED

#include <$include>
#include <math.h>
#include <stdint.h>
#include <string.h>

$constants

/* Addresses are on the device. Strides are in elements. */
typedef struct {
$fields
} ${name}_arguments;

typedef struct {
    $module modules[$count];
    $function functions[$count];$further_fields
} ${name}_kernels;

$images

static inline ${name}_arguments ${name}_defaults(void) {
    ${name}_arguments arguments;
    memset(&arguments, 0, sizeof arguments);
$defaults
    return arguments;
}

static inline $status ${name}_unload(${name}_kernels *kernels) {
    $status status = $success;
    for (int i = 0; i < $count; ++i) {
        $status result = kernels->modules[i] ? $unload(kernels->modules[i]) : $success;
        status = status == $success ? result : status;
    }
    memset(kernels, 0, sizeof *kernels);
    return status;
}

static inline $status ${name}_load(${name}_kernels *kernels) {
    $status status = $success;
    memset(kernels, 0, sizeof *kernels);
$loads
    if (status != $success) (void)${name}_unload(kernels);
    return status;
}

"""

FIXED = Template(
    _TITLE
    + """\
 *
 * $summary
 *
 *     ${name}_kernels kernels;
 *     ${name}_load(&kernels);                       Once for each $scope, while it is current.
 *     ${name}_arguments arguments = ${name}_defaults();
 *     arguments.a = ...;                            And every other address.
 *     ${name}_launch(&kernels, &arguments, stream);
 */
"""
    + _START
    + """\
/* Queues the product, and returns. An address that is null or misaligned gives $invalid.
 * Calls that may run at the same time need a workspace each. */
static inline $status ${name}_launch(
    const ${name}_kernels *kernels, const ${name}_arguments *arguments, $stream stream) {
    $status status = $success;
    (void)kernels, (void)arguments, (void)stream;
$launches
    return status;
}

#endif
"""
)

SERVING = Template(
    _TITLE
    + """\
 *
 *     ${name}_kernels kernels;
 *     ${name}_load(&kernels);                       Once for each $scope, while it is current.
 *     ${name}_arguments arguments = ${name}_defaults();
 *     arguments.m = ...;                            And the other sizes, the addresses, and strides if not packed.
 *     ${name}_workspace_bytes(&kernels, &arguments, &arguments.workspace_bytes);
 *     arguments.workspace = ...;
 *     ${name}_launch(&kernels, &arguments, stream);
 */
"""
    + _START
    + """\
$helpers

/* A solution only says what workspace it needs, unless `needed` is null. Then it launches. */
typedef $status (*${name}_solution)(const ${name}_kernels *, const ${name}_arguments *, size_t *needed, $stream);

$functions

static const ${name}_solution ${name}_solutions[] = {$solutions};

/* The solution to use for a range of M, at one N, K and batch. */
typedef struct {
    int product, solution;
    int64_t least_m, most_m, n, k, batch;
} ${name}_row;

static const ${name}_row ${name}_rows[] = {
$rows
};

static inline double ${name}_ratio(int64_t x, int64_t y) {
    return x < y ? (double)(y + 1) / (double)(x + 1) : (double)(x + 1) / (double)(y + 1);
}

/* Takes the nearest row whose solution serves. `chosen` is null if there is nothing to compute. */
static inline $status ${name}_select(
    const ${name}_kernels *kernels, const ${name}_arguments *arguments, ${name}_solution *chosen, size_t *needed) {
    char has_refused[sizeof ${name}_solutions / sizeof *${name}_solutions] = {0};
    const int64_t m = arguments->m, n = arguments->n, k = arguments->k, batch = arguments->batch;
    *chosen = NULL, *needed = 0;
$checks
    for (;;) {
        const ${name}_row *nearest = NULL;
        double least = 0;
        for (size_t i = 0; i < sizeof ${name}_rows / sizeof *${name}_rows; ++i) {
            const ${name}_row *row = &${name}_rows[i];
            if (row->product != arguments->product || has_refused[row->solution]) continue;
            const int64_t within = m < row->least_m ? row->least_m : m > row->most_m ? row->most_m : m;
            const double distance = ${name}_ratio(m, within) * ${name}_ratio(n, row->n) * ${name}_ratio(k, row->k) *
                                    ${name}_ratio(batch, row->batch);
            if (!nearest || distance < least) nearest = row, least = distance;
            if (least == 1) break;
        }
        if (!nearest) return $unsupported;
        *chosen = ${name}_solutions[nearest->solution];
        if ((*chosen)(kernels, arguments, needed, NULL) == $success) return $success;
        has_refused[nearest->solution] = 1;
    }
}

/* An address that is still null counts as aligned to 16 bytes. */
static inline $status ${name}_workspace_bytes(
    const ${name}_kernels *kernels, const ${name}_arguments *arguments, size_t *bytes) {
    ${name}_solution chosen;
    return ${name}_select(kernels, arguments, &chosen, bytes);
}

/* Queues the product, and returns. Calls that may run at the same time need a workspace each.
 * Nothing is launched if no kernel serves the problem, which gives $unsupported,
 * or if an argument is wrong or the workspace too small, which gives $invalid. */
static inline $status ${name}_launch(
    const ${name}_kernels *kernels, const ${name}_arguments *arguments, $stream stream) {
    ${name}_solution chosen;
    size_t needed;
    const $status status = ${name}_select(kernels, arguments, &chosen, &needed);
    if (status != $success || !chosen) return status;
    if (needed && (!arguments->workspace || (uintptr_t)arguments->workspace % $align)) return $invalid;
    return needed > arguments->workspace_bytes ? $invalid : chosen(kernels, arguments, NULL, stream);
}

#endif
"""
)

SOLUTION = Template("""\
/* $label */
static inline $status ${name}_solution_$number(
    const ${name}_kernels *kernels, const ${name}_arguments *arguments, size_t *needed, $stream stream) {
    $status status = $success;
$terms
    if (!$serves) return $unsupported;
    if (needed) return *needed = (size_t)$bytes, $success;
$launches
    return status;
}""")

TENSOR_MAP = Template("""\
unsigned char room_$slot[2 * sizeof(CUtensorMap)];
CUtensorMap *map_$slot = (CUtensorMap *)(room_$slot + (0 - (uintptr_t)room_$slot) % sizeof(CUtensorMap));
const cuuint64_t extents_$slot[] = {$extents}, strides_$slot[] = {$strides};
const cuuint32_t box_$slot[] = {$box}, steps_$slot[] = {$steps};
status = cuTensorMapEncodeTiled(
    map_$slot, CU_TENSOR_MAP_DATA_TYPE_$element, $rank, (void *)(uintptr_t)($base),
    extents_$slot, strides_$slot, box_$slot, steps_$slot, CU_TENSOR_MAP_INTERLEAVE_NONE,
    CU_TENSOR_MAP_SWIZZLE_$swizzle,
    ($promotion) > 128 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
if (status != CUDA_SUCCESS) return status;""")


@dataclass(frozen=True)
class Dialect:
    words: dict[str, str]  # For `FIXED` and `SERVING`.
    load: Template
    launch: Template
    resident: Template  # It finds how many of a kernel's work-groups the device holds at once.
    cluster_launch: Template | None = None  # If a launch of clusters is another call.


CUDA = Dialect(
    words={
        "include": "cuda.h",
        "library": "the driver (-lcuda)",
        "scope": "context",
        "status": "CUresult",
        "success": "CUDA_SUCCESS",
        "invalid": "CUDA_ERROR_INVALID_VALUE",
        "unsupported": "CUDA_ERROR_NOT_SUPPORTED",
        "count_units": """\
    CUdevice device = 0;
    if (status == CUDA_SUCCESS) status = cuCtxGetDevice(&device);
    if (status == CUDA_SUCCESS)
        status = cuDeviceGetAttribute(&units, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);""",
        "module": "CUmodule",
        "function": "CUfunction",
        "stream": "CUstream",
        "unload": "cuModuleUnload",
    },
    load=Template("""\
if (status == CUDA_SUCCESS) status = cuModuleLoadData(&kernels->modules[$index], $image);
if (status == CUDA_SUCCESS)
    status = cuModuleGetFunction(&kernels->functions[$index], kernels->modules[$index], "$symbol");
if (status == CUDA_SUCCESS)
    status = cuFuncSetAttribute(
        kernels->functions[$index], CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, $shared);"""),
    launch=Template("""\
void *parameters[] = {$pointers};
CUlaunchAttribute attributes[2];
CUlaunchConfig config = {$groups, 1, 1, $threads, 1, 1, $shared, stream, attributes, 0};
memset(attributes, 0, sizeof attributes);
${attributes}status = cuLaunchKernelEx(&config, kernels->functions[$index], parameters, NULL);"""),
    resident=Template("""\
if (status == CUDA_SUCCESS)
    status = cuOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernels->functions[$index], $threads, $shared);
kernels->resident[$index] = each * units;"""),
)
# A cluster lies within one group of SMs, and those differ in size.
RESIDENT_CLUSTERS = Template("""\
if (status == CUDA_SUCCESS) {
    CUlaunchAttribute attributes[1];
    CUlaunchConfig config = {$cluster, 1, 1, $threads, 1, 1, $shared, NULL, attributes, 0};
    memset(attributes, 0, sizeof attributes);
${attributes}    status = cuOccupancyMaxActiveClusters(&each, kernels->functions[$index], &config);
}
kernels->resident[$index] = each * $cluster;""")
CLUSTER = Template("""\
attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
attributes[config.numAttrs].value.clusterDim.x = $cluster;
attributes[config.numAttrs].value.clusterDim.y = 1;
attributes[config.numAttrs++].value.clusterDim.z = 1;
""")
DEPENDENT_LAUNCH = """\
attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
attributes[config.numAttrs++].value.programmaticStreamSerializationAllowed = 1;
"""

HIP = Dialect(
    words={
        "include": "hip/hip_runtime_api.h",
        "library": "HIP (-D__HIP_PLATFORM_AMD__ -lamdhip64)",
        "scope": "device",
        "status": "hipError_t",
        "success": "hipSuccess",
        "invalid": "hipErrorInvalidValue",
        "unsupported": "hipErrorNotSupported",
        "count_units": """\
    int device = 0;
    if (status == hipSuccess) status = hipGetDevice(&device);
    if (status == hipSuccess) status = hipDeviceGetAttribute(&units, hipDeviceAttributeMultiprocessorCount, device);""",
        "module": "hipModule_t",
        "function": "hipFunction_t",
        "stream": "hipStream_t",
        "unload": "hipModuleUnload",
    },
    load=Template("""\
if (status == hipSuccess) status = hipModuleLoadData(&kernels->modules[$index], $image);
if (status == hipSuccess)
    status = hipModuleGetFunction(&kernels->functions[$index], kernels->modules[$index], "$symbol");"""),
    launch=Template("""\
unsigned char block[$block_bytes] = {0};
size_t size = sizeof block;
void *extra[] = {HIP_LAUNCH_PARAM_BUFFER_POINTER, block, HIP_LAUNCH_PARAM_BUFFER_SIZE, &size, HIP_LAUNCH_PARAM_END};
$copies
status = hipModuleLaunchKernel(kernels->functions[$index], $groups, 1, 1, $threads, 1, 1, 0, stream, NULL, extra);"""),
    # On RDNA, HIP's own occupancy query counts for half of what it calls a unit.
    resident=Template("""\
each = $each;
kernels->resident[$index] = each * units;"""),
    cluster_launch=Template("""\
void *parameters[] = {$pointers};
const unsigned cluster[3] = {$cluster, 1, 1};
hipLaunchAttribute attribute;
HIP_LAUNCH_CONFIG config = {$groups, 1, 1, $threads, 1, 1, 0, stream, &attribute, 1};
memset(&attribute, 0, sizeof attribute);
attribute.id = (hipLaunchAttributeID)$cluster_attribute; /* The cluster's dimensions. */
memcpy(&attribute.val, cluster, sizeof cluster);
status = hipDrvLaunchKernelEx(&config, kernels->functions[$index], parameters, NULL);"""),
)
