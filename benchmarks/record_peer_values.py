"""Record Neural Tangents' float64 kernels for every layer and activation, as a fixture for the tests."""

import argparse
import json
from pathlib import Path
from typing import Any

from peer import ask_peer, peer_job
from peer_cases import Case, cases, inputs
from scipy.sparse import csr_array

import widelimit as wl

FIXTURE = Path(__file__).resolve().parent.parent / "tests/fixtures/neural_tangents.json"
KINDS = ("nngp", "ntk")


def arguments(record: dict[str, Any], samples: list[Any]) -> tuple[list[Any], list[Any] | None]:
    """A record's x1 and x2, from the JSON of its samples."""
    if isinstance(samples[0], dict):
        samples = [
            wl.Graph(one["nodes"], one["edges"] if "edges" in one else csr_array(one["weights"])) for one in samples
        ]
    return samples[:2], None if record.get("square") else samples[2:]


def question(case: Case) -> dict[str, Any]:
    options = {key: value for key, default in Case._field_defaults.items() if (value := getattr(case, key)) != default}
    return {"name": case.name, "network": json.loads(wl.to_json(case.net)), "inputs": case.inputs, **options}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="the Python of an environment with Neural Tangents")
    parser.add_argument("--all", action="store_true", help="also ask again for the cases that have not changed")
    options, samples, old = parser.parse_args(), inputs(), json.loads(FIXTURE.read_text())
    known = {
        json.dumps({key: value for key, value in record.items() if key not in KINDS}): record
        for record in old["cases"]
        if not options.all and old["inputs"][record["inputs"]] == samples.get(record["inputs"])
    }
    records, jobs = [], []
    for case in cases():
        records.append(record := known.get(json.dumps(question(case)), question(case)))
        if "ntk" not in record:
            kernel = wl.Kernel(case.net, parametrization=case.parametrization)
            jobs.append(peer_job(kernel, *arguments(record, samples[case.inputs]), kinds=KINDS, spatial=case.spatial))
    answers = iter(ask_peer(options.peer, jobs))
    lines = ",\n".join(json.dumps(record if "ntk" in record else record | next(answers)) for record in records)
    FIXTURE.write_text(
        f'{{"peer": "neural-tangents 0.6.5",\n"inputs": {json.dumps(samples)},\n"cases": [\n{lines}\n]}}\n'
    )


if __name__ == "__main__":
    main()
