"""The examples in each command's `--help`, and in docs/commands.md."""

EXAMPLES: dict[str, tuple[str, ...]] = {
    "": ("demo", "run model.onnx --precision fp32,fp16 --dim batch=1,8", "compare --by precision"),
    "demo": ("demo", "demo --devices kind=cpu"),
    "inspect": (
        "inspect model.onnx --init campaign.yaml",
        "inspect model.onnx --samples 'data/*.npz'",
    ),
    "plan": (
        "plan model.onnx --precision fp32,int8 --dim batch=1,8",
        "plan campaign.yaml --address lab-head:6379",
    ),
    "run": (
        "run model.onnx --precision fp32,fp16 --dim batch=1,8",
        "run campaign.yaml --address lab-head:6379 --deadline 07:00",
        "run model.onnx --dim batch=1,4 --sources 40 --fps 30 --energy",
        "run campaign.yaml --resume",
    ),
    "trtexec": (
        "trtexec -- --onnx=model.onnx --fp16 --shapes=x:8x3x224x224",
        "trtexec --print-campaign -- --onnx=model.onnx --int8",
    ),
    "show": ("show --where precision=fp16 --format csv", "show --reproduce"),
    "compare": (
        "compare --by precision --baseline precision=fp32",
        "compare --by device --where 'batch>=8' --summary",
    ),
    "advise": (
        "advise bert.onnx --traffic lengths.csv --precision fp16",
        "advise bert.onnx --samples 'requests/*.npz' --no-padding",
    ),
    "procure": (
        "procure --rate 5000 --p99 20ms --price L4=2500",
        "procure --sources 40 --fps 30 --p99 50ms --prices prices.csv",
    ),
    "layers": (
        "layers --by module --depth 3",
        "layers --baseline precision=fp16 --candidate precision=int8",
    ),
    "report": (
        "report --out report.html",
        "report --out buy.html --rate 2000 --p99 20ms --prices prices.csv",
    ),
    "check": (
        "check --threshold 5% --junit junit.xml",
        "check --baseline runtime=trt10 --candidate runtime=trt11",
        "check --accept latest",
    ),
    "merge": ("merge gpu-store cpu-store --store all", "merge nightly --store s3://perf/trtfleet"),
    "export": ("export --out probe", "export campaign.yaml --host probe/host.json --out jobs"),
    "devices": ("devices --devices kind=gpu", "devices --address lab-head:6379 --fleet fleet.yaml"),
    "doctor": (
        "doctor",
        "doctor --runtime trt10=/opt/trt10/bin/python",
        "doctor --thorough --out doctor.json",
    ),
    "import": ("import logs/ --device-model 'Jetson AGX Orin' --power-mode MAXN",),
    "head": ("head start", "head status"),
    "head start": ("head start", "head start --foreground --address lab-head:6379"),
    "head status": ("head status",),
    "head stop": ("head stop",),
    "agent": ("agent start --address lab-head:6379", "agent status"),
    "agent start": ("agent start --address lab-head:6379 --tag rack=a",),
    "agent status": ("agent status",),
    "agent stop": ("agent stop",),
    "cache": ("cache list", "cache prune --max-size 20GB"),
    "cache list": ("cache list --address lab-head:6379",),
    "cache prune": ("cache prune --max-size 20GB",),
    "cache export": ("cache export --where precision=fp16,profile=small --out engine",),
}


def examples_of(name: str) -> list[str]:
    return [f"trtfleet {line}" for line in EXAMPLES.get(name, ())]
