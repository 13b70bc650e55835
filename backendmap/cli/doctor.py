"""`backendmap doctor`: show the device, the versions and the backends, and what is wrong."""

from __future__ import annotations

import contextlib
import platform
import sys
from functools import partial
from typing import Annotated, Any

import importlib_metadata as metadata
import typer

from backendmap import __version__
from backendmap._compat import versions
from backendmap.cli import output
from backendmap.core import discovery, dispatch, nccl, plugins
from backendmap.core.errors import BackendNotInstalledError
from backendmap.core.imports import import_object
from backendmap.core.mapping import BackendMapping


def doctor(
    backend: Annotated[
        str | None, typer.Argument(help="Check only this one, and exit with 1 if it does not load.")
    ] = None,
    json: output.JsonFlag = False,
) -> None:
    """Show each backend, where it comes from, its classes, and why any of them does not load."""
    names = discovery.backends()
    if backend is not None and backend not in names:
        output.fail(discovery.unknown_backend(backend))
    entry_points = plugins.scan_entry_points()
    # A framework may print when it is imported.
    with contextlib.redirect_stdout(sys.stderr):
        setup = _build_setup_report()
        reports = [_build_report(n, entry_points.get(n, [])) for n in names if backend in (None, n)]
    if json:
        output.print_json({"version": __version__, **setup, "backends": reports})
    else:
        _print_setup_report(setup)
        for report in reports:
            _print_report(report)
    if backend is not None and reports[0]["status"] != "ok":
        raise typer.Exit(1)


def _build_setup_report() -> dict[str, Any]:
    packages = {}
    for name in versions.TESTED:
        found = _get_version(name)
        packages[name] = {
            "version": found,
            "tested": found is not None and versions.is_tested(name, found),
            "tested_range": versions.tested_range(name),
        }
    try:
        device, problem = _describe_device(), nccl.describe_loaded()
    except Exception as error:  # Such as an ImportError, or a driver's.
        device = None
        problem = f"torch failed: {type(error).__name__}: {error}{nccl.explain_import_error(error)}"
    return {"device": device, "packages": packages, "errors": [problem] if problem else []}


def _describe_device() -> dict[str, Any]:
    import torch

    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    module = torch.get_device_module(device)
    count = module.device_count()
    if device.type == "cpu":
        names = [platform.machine()]
    else:
        names = (
            list(map(module.get_device_name, range(count)))
            if hasattr(module, "get_device_name")
            else []
        )
    backends = (
        torch.distributed.Backend.default_device_backend_map
        if torch.distributed.is_available()
        else {}
    )
    return {
        "type": device.type,
        "name": ", ".join(dict.fromkeys(names)) or None,
        "count": count,
        "collectives": backends.get(device.type),
    }


def _print_setup_report(report: dict[str, Any]) -> None:
    if device := report["device"]:
        name = f" ({device['name']})" if device["name"] else ""
        collectives = device["collectives"] or "none"
        output.print_line(
            f"device: {device['count']} x {device['type']}{name}, collectives: {collectives}",
            "bold",
        )
    for package, found in report["packages"].items():
        if found["version"] is None:
            output.print_line(f"{package}: not installed", "yellow")
        elif found["tested"]:
            output.print_line(f"{package} {found['version']}: tested")
        else:
            note = f"not tested; {found['tested_range']} are"
            output.print_line(f"{package} {found['version']}: {note}", "yellow")
    for error in report["errors"]:
        output.print_line(error, "red")
    output.print_line("")


def _build_report(name: str, entry_points: list[metadata.EntryPoint]) -> dict[str, Any]:
    origins = [f"{plugins.distribution_of(entry)} ({entry.value})" for entry in entry_points]
    built_in = name in discovery.BUILT_IN
    report: dict[str, Any] = {
        "name": name,
        "source": f"built in, backendmap {__version__}" if built_in else ", ".join(origins),
        "ignored_plugins": origins if built_in else [],
        "packages": {},
        "kinds": {},
        "implementations": {},
    }
    errors: list[Exception] = []
    try:
        mapping = BackendMapping(name)
    except ImportError as error:
        errors.append(error)
    else:
        for requirement in mapping._declared._packages.values():
            report["packages"][requirement] = _get_version(requirement)
        for kind, path in mapping.backend_mapping.items():
            report["kinds"][kind] = {"class": path, "loads": _try_load(mapping, kind, errors)}
        report["implementations"] = _list_implementations(mapping)
        if not errors:
            _load_components(mapping, errors)
    absent = all(isinstance(error, BackendNotInstalledError) for error in errors)
    report["status"] = "ok" if not errors else "not installed" if absent else "broken"
    report["errors"] = list(dict.fromkeys(map(str, errors)))
    return report


def _try_load(mapping: BackendMapping, kind: str, errors: list[Exception]) -> bool:
    try:
        mapping.load(kind)
    except (ImportError, TypeError) as error:
        errors.append(error)
        return False
    return True


def _list_implementations(mapping: BackendMapping) -> dict[str, list[str]]:
    offered = mapping._declared._implementations
    return {key: [f"{mapping.backend}.{name}" for name in names] for key, names in offered.items()}


def _load_components(mapping: BackendMapping, errors: list[Exception]) -> None:
    declared = mapping._declared
    paths = [path for names in declared._implementations.values() for path in names.values()]
    for load in (
        *(partial(import_object, path, mapping.backend, declared._packages) for path in paths),
        *(
            partial(dispatch.get_component, mapping.backend, which)
            for which in ("storage", "runtime")
        ),
    ):
        try:
            load()
        except ImportError as error:
            errors.append(error)


def _get_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _print_report(report: dict[str, Any]) -> None:
    colour = {"ok": "green", "broken": "red"}.get(report["status"], "yellow")
    output.print_line(f"{report['name']}: {report['status']}", f"bold {colour}")
    output.print_line(f" from {report['source']}")
    if report["packages"]:
        versions = (f"{name} {found or '(absent)'}" for name, found in report["packages"].items())
        output.print_line(f" uses {', '.join(versions)}")
    for origin in report["ignored_plugins"]:
        output.print_line(f" {origin} also claims this name, and is ignored", "yellow")
    if report["kinds"]:
        kinds = report["kinds"].items()
        rows = ((kind, info["class"], "yes" if info["loads"] else "no") for kind, info in kinds)
        output.print_table(("kind", "class", "loads"), rows)
    for key, names in report["implementations"].items():
        output.print_line(f" {key} implementations: {', '.join(names)}")
    for error in report["errors"]:
        output.print_line(f" {error}", colour)
    output.print_line("")
