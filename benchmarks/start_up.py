"""Seconds from starting `ternq-iree generate` to its first text, cold and from the caches, and its peak on a GPU.

`python benchmarks/start_up.py model.gguf [more of the command's options]`. Cold, NVIDIA's cache is empty too.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time


def gpu_mebibytes():
    if not shutil.which("nvidia-smi"):
        return 0
    return int(
        subprocess.check_output(["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"])
    )


def generate(prompt, environment):
    command = [sys.executable, "-m", "ternq_iree", "generate", *sys.argv[1:], "-p", prompt, "-n", "1000"]
    start, idle, peak = time.perf_counter(), gpu_mebibytes(), 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdout.read(1)
        seconds = time.perf_counter() - start
        while process.poll() is None:
            peak = max(peak, gpu_mebibytes() - idle)
    assert process.returncode == 0
    return f"first text after {seconds:.1f} s, {peak} MiB on the GPU"


print(f"the file has {os.path.getsize(sys.argv[1]) / 2**20:.0f} MiB")
with tempfile.TemporaryDirectory() as cache:
    environment = os.environ | {"TERNQ_CACHE_DIR": f"{cache}/ours", "CUDA_CACHE_PATH": f"{cache}/nvidia"}
    for name, prompt in (("cold", "Hello"), ("cached", "Hello"), ("a long prompt, partly cold", "Hello " * 90)):
        print(f"{name}: {generate(prompt, environment)}", flush=True)
