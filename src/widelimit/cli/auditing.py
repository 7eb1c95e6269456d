"""`widelimit audit`: from the flags to a list of the samples, and a page."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from widelimit._util.errors import WidelimitError
from widelimit.auto.auditing import audit
from widelimit.cli.fitting import check_output, dry_fit, input_files, read_for, refuse_overwriting, unfitted_model
from widelimit.cli.flags import Placement, Recipe
from widelimit.cli.hints import suggest_backbone
from widelimit.cli.holding_out import taken_out
from widelimit.cli.output import Outcome, say
from widelimit.cli.prediction_files import Columns, check_length, format_of, print_columns, save_columns
from widelimit.data.request import Request
from widelimit.views.audit_page import write_audit_page
from widelimit.views.findings import Findings
from widelimit.views.reporting import check_destination


def run_audit(
    request: Request, output: Path | None, report: Path | None, recipe: Recipe, placement: Placement, *, as_json: bool
) -> Outcome | None:
    model = unfitted_model(recipe, replace(placement, no_cache=True))  # no later command could use the factor
    if output:
        check_output(output, *input_files(request, recipe))
    elif as_json and not placement.dry_run:
        raise WidelimitError("--json and the list would share standard output. Name a file for the list, with -o FILE.")
    if report:
        refuse_overwriting("--report", report, *input_files(request, recipe))
        check_destination(report)
        if output and output.resolve() == report.resolve():
            raise WidelimitError(f"-o and --report both name {report}. Give each a file of its own.")
    model, data, y = read_for(model, replace(request, spelled=True), recipe)
    data, groups, order = taken_out(request, recipe, data)
    suggest_backbone("audit", request, output, recipe, data)
    if output:
        check_length(output, len(y))
    if placement.dry_run:
        return dry_fit(model, request, data, y, groups, order)

    findings = Findings.of(data._replace(y=y), audit(model, data.x, y, groups, order, progress=True))
    if data.lines is None and not data.files:
        say("In the list, the file's first sample is row 0.")
    counts = findings.counts
    lines = [
        f"The model disputes {counts['disputed']:,} of {len(y):,} labels.",
        f"Sets of duplicates: {counts['duplicate_sets']:,}, and {counts['conflicting_sets']:,} with different labels.",
    ]
    lines += [findings.warning] if findings.warning else []
    if report:
        write_audit_page(findings, report, request.path.resolve().name, model.kernel_name_)
        lines.append(f"Wrote the report to {report}.")
    if not output:
        for line in lines:
            say(line)
        print_columns(_columns(findings))
        return None
    save_columns(output, _columns(findings), "Audit")
    files = {"output": str(output), "report": report and str(report)}
    return Outcome([*lines, f"Wrote the list to {output}, as {format_of(output)}."], {**counts, **files})


def _columns(findings: Findings) -> Columns:
    found, names = findings.audit, findings.data.places
    columns = {
        "file" if findings.data.files else "row": names,
        "label": findings.labels,
        "suggestion": findings.suggestions,
        "score": np.array([float(f"{score:.6g}") for score in found.scores]),
    }
    of_copies = {
        "duplicate": np.where(found.duplicates.exact, "exact", "near"),
        "duplicate_of": names[found.duplicates.partners],
        "duplicate_set": findings.set_numbers,
        "labels_differ": np.where(findings.conflicts, "yes", "no"),
    }
    columns |= {
        name: np.where(found.duplicates.partners < 0, np.array(None), cells) for name, cells in of_copies.items()
    }
    columns |= {"target": found.targets} if findings.has_several_targets else {}
    return [(name, cells[found.ranking].tolist()) for name, cells in columns.items()]
