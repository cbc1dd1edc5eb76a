"""The verdict on a run, in one sentence."""

from gpumond.analysis.advice.headline import Headline
from gpumond.model.text import span
from gpumond.wording.catalogue import ADVICE

_TEXTS = {
    "hang": ADVICE["hang"].text,
    "fault": "A GPU had a fault during the run",
    "spinning": "The run ends in {time} of spinning, which may be a hang",
    "advice": "{title}",
    "findings": "No advice for the program, but see the findings",
    "little_work": "Too little GPU work to judge: {time} at most",
    "open_questions": "No verdict: the readings leave questions open",
    "no_cause": "No clear cause, but {did}",
    "clear": "No {flaws} was found: {did}",
    "short_waits": "No {flaws} was found: {did}; the readings would not show very short waits",
    "unsplit": "No {flaws} was found: {did}; the readings cannot tell work from waiting",
    "partly_unsplit": "No {flaws} was found: {did}; the readings cannot always tell work from "
    "waiting",
    "no_input": "No readings to judge",
    "silent_gpus": "No verdict: the GPUs gave no readings",
    "few_readings": "Too few readings to tell whether a GPU was used",
    "no_utilization": "No verdict: the GPUs gave no utilization, as under MIG",
    "partly_observed": "No kernel was seen, but not all of the GPU time was observed",
    "no_gpu": "The run never used a GPU: none was in sight",
    "untouched": "The run never used a GPU: no kernel was seen",
    "loaded": "The run never used a GPU: no kernel was seen",
    "only_traced": "No verdict: kernels ran, but only the trace shows them",
    "trace_totals": "No verdict: totals do not show how long the GPU stood idle",
    "trace_no_cuda": "No verdict on the GPUs: the trace has no CUDA events",
    "trace_cut_off": "No verdict: a trace is cut off",
    "trace_no_cause": "No clear cause, but compute takes only {share:.0%} of the traced time",
    "trace_clear": "The trace shows no {flaws}: compute takes {share:.0%} of the traced time",
}
_TOO_BRIEF = (
    "The program ended before it reached its GPU work, or that work fell between two readings."
)
LIKELY_REASONS = {
    "no_gpu": (
        "The job was given no GPU: ask for one with --gpus or --gres=gpu:1.",
        "The driver, or its library, is missing or hidden from this container: see "
        "`gpumond doctor`.",
    ),
    "untouched": (
        "The framework is a CPU-only build, or is too new for the driver: "
        "check torch.cuda.is_available().",
        'The model and the data were never moved to the GPU, as with .to("cuda").',
        "CUDA_VISIBLE_DEVICES is empty or names another GPU, or a container lacks --nv or --gpus.",
        _TOO_BRIEF,
    ),
    "loaded": (
        "The program took GPU memory, but then computed on the CPU or waited for input.",
        _TOO_BRIEF,
    ),
}


def headline_text(headline: Headline, gpus: int, first_advice: str) -> str:
    """`first_advice` is the title of the advice that ranks first."""
    _, topic, figure, ruled_out, only_busy, waited = headline
    *most, last = ruled_out or [""]
    verb = f"{'were' if gpus > 1 else 'was'} busy" if only_busy else "worked"
    waiting = f" and waited {'at least ' * only_busy}{waited:.0%}" if waited else ""
    return _TEXTS[topic].format(
        title=first_advice,
        time=span(figure),
        share=figure,
        flaws=f"{', '.join(most)} or {last}" if most else last,
        did=f"once started, the GPU{'s' * (gpus > 1)} {verb} {figure:.0%} of the time{waiting}",
    )
