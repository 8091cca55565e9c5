"""Render a benchmark's report as text."""

from typing import Any

from finetune.bench.options import PEERS
from finetune.utils.text import printable, table

COLUMNS = {
    "micro_batch_size": ("micro-batch", "d"),
    "tokens_per_s": ("tokens/s", ",.0f"),
    "mfu": ("MFU", ".1%"),
    "allocated_gib": ("peak GiB", ".2f"),
    "first_step_s": ("first step, s", ".1f"),
    "last_loss": ("last loss", ".4f"),
    "speed_ratio": ("our speed", ".2f"),
    "memory_ratio": ("our memory", ".2f"),
}


def title_of(trainer: str) -> str:
    return PEERS[trainer].title if trainer in PEERS else trainer


def describe_work(report: dict[str, Any]) -> str:
    lora = f" with LoRA {report['lora_rank']}" if report["lora_rank"] else ""
    layers = f" (first {report['layers']} layers)" if report.get("layers") else ""
    work = "{model}{layers}{lora}, {rows} x {row_length} tokens a step, {data}, on {device}"
    return printable(work.format(**report | {"lora": lora, "layers": layers}))


def describe_attention(attention: dict[str, Any]) -> str:
    return (
        "attention alone, forward and backward: ms for {tokens:,} tokens in {precision}, "
        "{heads} heads, {key_heads} KV heads, head_dim {head_size}"
    ).format(**attention)


def render(report: dict[str, Any]) -> str:
    results, notes = report["results"], []
    rows = [("", *(title for title, _ in COLUMNS.values()))]
    for name, result in results.items():
        if "failure" in result:
            notes.append(f"{title_of(name)}: not run: {result['failure']}")
        else:
            rows.append((title_of(name), *(_cell(result, key) for key in COLUMNS)))
            if name in PEERS:
                limit = result.get("limit_gib")
                within = (
                    f"; {result['reserved_gib']:.2f} of {limit:g} GiB reserved" if limit else ""
                )
                notes.append(f"{title_of(name)}: {result['kernels']}{within}")
    versions = ", ".join(" ".join(pair) for pair in report["versions"].items())
    lines = [f"{describe_work(report)} ({versions})", table(rows), *notes]
    lines += _our_notes(next(iter(results.values())))
    if attention := report.get("attention"):
        lines += ["", describe_attention(attention), *_attention_table(attention["times"])]
    return printable("\n".join([*lines, f"bench.json and bench.svg are in {report['output']}"]))


def _cell(result: dict[str, Any], key: str) -> str:
    if key not in result:
        return "-"
    return format(result[key], COLUMNS[key][1]) + "x" * key.endswith("ratio")


def _our_notes(ours: dict[str, Any]) -> list[str]:
    notes = ["ours: {precision}, blocks in {block_precision}; {kernels}".format(**ours)]
    if "reserved_gib" in ours:
        state = "on" if ours["cuda_graphs"] else "off"
        notes.append(f"CUDA graphs: {state}, as {ours['cuda_graphs_reason']}")
        memory = (
            "memory: {estimated_gib:.2f} GiB by estimate, {reserved_gib:.2f} reserved, "
            "{driver_allocations} driver allocations, {checkpointing} blocks recomputed"
        )
        notes.append(memory.format(**ours))
    if checks := ours["parity_checks"]:
        delta = max(abs(check["parity/loss_delta"]) for check in checks)
        cosine = min(check["parity/grad_cosine"] for check in checks)
        notes.append(
            f"parity {'FAILED' if ours['parity_failures'] else 'holds'}: loss within {delta:.5f}, "
            f"gradient cosine at least {cosine:.5f}, in {len(checks)} checks that are not timed "
            f"(the last took {checks[-1]['parity/seconds']:.1f} s)"
        )
    return notes


def _attention_table(times: list[dict[str, Any]]) -> list[str]:
    backends = list(dict.fromkeys(entry["backend"] for entry in times))
    rows: dict[tuple[str, str], list[str]] = {("rows", "length"): backends}
    failures = {}
    for entry in times:
        cell = "-" if entry["failure"] else f"{entry['milliseconds']:.2f}"
        rows.setdefault((entry["rows"], f"{entry['length']:,}"), []).append(cell)
        if entry["failure"]:
            failures[entry["backend"]] = f"- {entry['backend']}: {entry['failure'][:120]}"
    return [table([(*labels, *cells) for labels, cells in rows.items()]), *failures.values()]
