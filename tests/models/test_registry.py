import subprocess
import sys

# The engine's modules would take long to import; they reach the families through the registry.
ENTRY_POINTS = ["cli.main", "gateway.main", "preprocessor.main", "models.registry"]


def test_a_service_imports_no_tiny_checkpoint():
    imports = ", ".join(f"chiasm.{name}" for name in ENTRY_POINTS)
    script = f"import sys, {imports}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "chiasm.models.native.kimi.family" in modules
    assert [name for name in modules if name.startswith("chiasm.") and ".tiny" in name] == []
