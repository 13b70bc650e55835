from tests.support.processes import ROOT, run


def same_mlp(backend):
    """Run the example on one backend; return its error and its linears' implementations."""
    output = run(ROOT / "examples/same_mlp.py", backend, fork=True).stdout
    (line,) = [line for line in output.splitlines() if "relative error" in line]
    _, _, _, error, *chosen = line.replace(",", "").split()
    return float(error), chosen
