"""Times `import depthwise` and the first call, in a process with an empty cache and then in later ones.

python benchmarks/startup.py
"""

import os
import subprocess
import sys
import tempfile

CODE = """
import time
start = time.perf_counter()
import numpy as np
import depthwise as dw
imported = time.perf_counter()
dw.conv2d(np.ones((1, 56, 56, 144), "f"), np.ones((3, 3, 144), "f"), padding=1)
end = time.perf_counter()
print(f"{end - start:.3f} s, of which {imported - start:.3f} s to import")
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        # An installed package has its bytecode, so the first process may write it.
        variables = os.environ | {"DEPTHWISE_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
        for number in range(1, 6):
            print(f"process {number}: ", end="", flush=True)
            subprocess.run([sys.executable, "-c", CODE], env=variables, check=True)
