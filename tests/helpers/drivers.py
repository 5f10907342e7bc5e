import subprocess


def fake_driver(folder, version):
    """Builds a libcuda.so.1 in `folder` that only tells its CUDA version, such as 12040."""
    source = f"int cuDriverGetVersion(int* version) {{ *version = {version}; return 0; }}"
    command = ["cc", "-x", "c", "-", "-shared", "-fPIC", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    return folder
