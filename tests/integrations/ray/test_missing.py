import subprocess
import sys


def test_without_ray_the_error_names_the_extra():
    program = "import sys; sys.modules['ray'] = None; import asynccontainer.integrations.ray"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    last = done.stderr.splitlines()[-1]
    assert last.startswith("ModuleNotFoundError")
    assert "pip install 'asynccontainer[ray]'" in last
