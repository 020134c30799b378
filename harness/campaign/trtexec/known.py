"""Every flag of trtexec 8.5 to 11, and what becomes of those that no setting stands for."""

from __future__ import annotations


def _flags(names: str) -> tuple[str, ...]:
    return tuple(f"--{name}" for name in names.split())


def _table(reasons: dict[str, str]) -> dict[str, str]:
    return {flag: reason for names, reason in reasons.items() for flag in _flags(names)}


SWITCHES = _flags(
    "fp16 bf16 int8 fp8 best noTF32 stronglyTyped allowGPUFallback skipInference buildOnly "
    "noBuilderCache useCudaGraph noCudaGraph dumpProfile dumpLayerInfo verbose"
)
# trtexec fails if one of these has no value. Without one, those in MAY_BE_EMPTY do nothing.
NEED_A_VALUE = _flags(
    "onnx loadEngine saveEngine profile useProfile device useDLACore workspace sparsity batch "
    "builderOptimizationLevel tilingOptimizationLevel warmUp duration iterations idleTime "
    "streams infStreams"
)
MAY_BE_EMPTY = _flags(
    "minShapes optShapes maxShapes shapes layerPrecisions precisionConstraints inputIOFormats "
    "outputIOFormats calib timingCacheFile memPoolSize plugins staticPlugins dynamicPlugins "
    "loadInputs profilingVerbosity nvtxMode exportTimes exportProfile exportLayerInfo"
)
REPEATABLE = _flags(
    "profile minShapes optShapes maxShapes plugins staticPlugins dynamicPlugins "
    "setPluginsToSerialize"
)

_DIFFERS = "so the engine and its speed may differ from trtexec's"
# These ask for another kind of file than the plain engine that is built here.
OTHER_ENGINES = _table(
    {
        "refit": f"not applied: the engine is not refittable, {_DIFFERS}",
        "weightless stripWeights stripAllWeights": "not applied: the engine keeps its weights",
        "vc versionCompatible": f"not applied: the build is for one TensorRT version, {_DIFFERS}",
        "hardwareCompatibilityLevel": f"not applied: each device builds for itself, {_DIFFERS}",
        "runtimePlatform": "not applied: the engine is for the platform that builds it",
        "buildDLAStandalone": "not applied: a TensorRT engine is built, not a cuDLA loadable",
        "allowWeightStreaming": f"not applied: all weights stay on the device, {_DIFFERS}",
        "setPluginsToSerialize": "not applied: plugins travel beside the engine, not inside it",
        "markDebug markUnfusedTensorsAsDebugTensors": "not applied: no tensor is marked",
    }
)
# These values ask for what happens anyway.
DEFAULTS = {"--hardwareCompatibilityLevel": "none", "--runtimePlatform": "SameAsBuild"}

NOTED_IN_BUILDS = OTHER_ENGINES | _table(
    {
        "explicitBatch explicitPrecision": "has no effect, in trtexec either",
        "int4": "not applied: 4-bit weights come from the file's Q/DQ nodes, with or without it",
        "tacticSources heuristic preview maxTactics maxAuxStreams minTiming avgTiming "
        "l2LimitForTiling decomposableAttentions distributiveIndependence setBuildRoute": (
            f"not applied: the builder's default holds, {_DIFFERS}"
        ),
        "ni nativeInstanceNorm pi pluginInstanceNorm enablePluginOverride adjustForDLA "
        "uint8AsymmetricQuantizationDLA": f"not passed to the ONNX parser, {_DIFFERS}",
        "directIO": f"not applied: TensorRT may reformat inputs and outputs, {_DIFFERS}",
        "layerOutputTypes": f"not applied: only --layerPrecisions pins layers, {_DIFFERS}",
        "layerDeviceTypes": f"not applied: TensorRT places each layer, {_DIFFERS}",
        "minShapesCalib optShapesCalib maxShapesCalib calibProfile": (
            "not applied: calibration runs at the first profile's opt shapes"
        ),
        "noCompilationCache errorOnTimingCacheMiss": "not applied: it concerns only the build",
        "excludeLeanRuntime ignoreParsedPluginLibs": "changes nothing: no runtime is embedded",
        "monitorMemory reportCapabilityDLA": "not reported. --verbose fills the job's log",
    }
)
NOTED = _table(
    {
        "noDataTransfers": "changes nothing: copies are timed apart from median_ms",
        "includeDataTransfers exposeDMA": (
            'copies are timed apart: median_ms is trtexec\'s "GPU Compute Time", and '
            'host_median_ms its "Latency"'
        ),
        "useSpinWait": "changes nothing: the timing loop always spins",
        "noSpinWait": "not applied: the timing loop always spins",
        "separateProfileRun": "changes nothing: layers are always profiled in a pass of their own",
        "threads": "changes nothing: each stream has a thread of its own",
        "sleepTime": "not applied: nothing waits between a launch and its compute",
        "useManagedMemory": "not applied: buffers are device memory, so the speed may differ",
        "persistentCacheRatio": "not applied: no L2 cache is set aside, so the speed may differ",
        "weightStreamingBudget": "not applied: weights are not streamed, so the speed may differ",
        "allocationStrategy dlaWorkspaceAllocationStrategy": (
            "not applied: memory is allocated in TensorRT's default way"
        ),
        "avgRuns": "changes nothing: it only groups the lines of trtexec's log",
        "percentile": "rows hold the median, p90 and p99; --exportTimes gives every sample",
        "timeDeserialize timeRefit": "not measured: only building and inference are timed",
        "dumpOutput exportOutput dumpRawBindingsToFile saveDebugTensors saveAllDebugTensors": (
            "no tensors are written. An ONNX model's outputs are checked against a reference"
        ),
        "loadRefOutputs accuracyAlgorithm accuracyThreshold atol rtol": (
            "not applied: the check is against the ONNX model, with a campaign's `accuracy` limits"
        ),
        "dumpRefit": "not printed: nothing is refitted",
        "dumpOptimizationProfile": "see the rows' min_shapes, opt_shapes and max_shapes",
        "useRuntime leanDLLPath": "not applied: engines run in the full runtime",
        "tempdir tempfileControls asyncFileReader": "not applied: it concerns only loading",
    }
)
REFUSED = _table(
    {
        "deploy model": "TensorRT has dropped Caffe. Convert the model to ONNX, and use --onnx",
        "uff uffInput uffNHWC": (
            "TensorRT has dropped UFF. Convert the model with tf2onnx, and use --onnx"
        ),
        "output": (
            "it belongs to Caffe and UFF, which TensorRT has dropped. An ONNX model names its own "
            "outputs: use --onnx without it"
        ),
        "maxBatch": (
            "TensorRT has dropped implicit batch. Export an open batch dimension, and use "
            "--minShapes, --optShapes and --maxShapes"
        ),
        "safe consistency restricted safetyPlugins dumpKernelText dumpCheckerBlob loadCheckerBlob "
        "reference remoteAutoTuningConfig remoteConfig cpuOnly": (
            "a safety build needs TensorRT's safety runtime, which trtfleet does not drive. Leave "
            "the safety flags out to time a standard engine"
        ),
        "tuneBuildRoutes tuneBuildRouteFile tuningSearch tuningTimeOut tuningCacheFile continue "
        "tuningResultFile dryRun saveAllEngines helpBuildRoute": (
            "build routes are not searched here. Tune with trtexec, then use --loadEngine"
        ),
        "refitFromOnnx": "engines are not refitted here. Build from that file with --onnx",
        "refPair": "give one --loadInputs, or several sets of inputs as a campaign's `samples`",
        "getPlanVersionOnly": "there is nothing to measure. Ask trtexec itself",
        "help": "see `trtfleet trtexec --help`",
    }
)
IMPLICIT_BATCH = (
    "TensorRT has dropped implicit batch. Put the batch in --shapes, as in --shapes=x:8x3x224x224"
)
# Not trtexec's, but often written.
MISTAKEN = _table(
    {
        "fp32": "fp32 is the default, with TF32 on. Leave it out, or use --noTF32",
        "tf32": "TF32 is on by default. Leave it out",
        "engine": "Use --saveEngine or --loadEngine",
        "devices address runtime fleet store format passes print-campaign": (
            "It is trtfleet's, and goes before the --"
        ),
    }
)
ALL = (*SWITCHES, *NEED_A_VALUE, *MAY_BE_EMPTY, *NOTED_IN_BUILDS, *NOTED, *REFUSED)
