"""What the driver's XID codes mean, whose fault they are, and what is done about each."""

from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from gpumond.model.settings import setting, whole_number

Action = Literal["drain", "recur", "warn", "ignore"]


class XidMeaning(NamedTuple):
    meaning: str
    # Firmware counts as hardware. A notice is what NVIDIA's catalog says to ignore.
    origin: Literal["hardware", "application", "notice", "unknown"]
    needs_reset: bool  # by the catalog
    provokable: bool = False  # a program can raise it on a healthy GPU

    @property
    def action(self) -> Action:
        """Unless the site says otherwise."""
        if self.needs_reset:
            return "recur" if self.provokable else "drain"
        return "warn" if self.origin in ("hardware", "unknown") else "ignore"


_application = partial(XidMeaning, origin="application", needs_reset=False, provokable=True)
_notice = partial(XidMeaning, origin="notice", needs_reset=False)
_handled = partial(XidMeaning, origin="hardware", needs_reset=False)
_fatal = partial(XidMeaning, origin="hardware", needs_reset=True)

_COPY_ENGINES = 39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136)
_VIDEO_DECODERS = 68, 83, 84, 88, 89, 96, 97, 98
_JPEG_DECODERS = 82, *range(99, 106)

_XIDS = {
    **dict.fromkeys(_COPY_ENGINES, _application("a copy engine raised an exception")),
    **dict.fromkeys(_VIDEO_DECODERS, _application("a video decoder raised an exception")),
    **dict.fromkeys(_JPEG_DECODERS, _application("a JPEG decoder raised an exception")),
    **dict.fromkeys((86, 139), _application("the optical flow engine raised an exception")),
    **dict.fromkeys((11, 25, 32), _application("a command stream was corrupt")),
    **dict.fromkeys((37, 38), _notice("the driver's firmware reported an error")),
    **dict.fromkeys((66, 67), _notice("the driver made an access that is not allowed")),
    **dict.fromkeys((106, 107), _notice("a test message from the management controller")),
    **dict.fromkeys((152, 153), _notice("an error in the deep learning accelerator")),
    8: _application("work on a channel timed out"),
    13: _application("a kernel raised an exception, such as an access out of range"),
    14: _notice("an error that was made up for a test"),
    31: _application("a kernel touched an address that is not mapped"),
    43: _application("a channel was stopped after a fault in the application"),
    44: _notice("the graphics engine faulted while it switched contexts"),
    45: _application("channels were cleaned up after a kill or an earlier error"),
    46: _fatal("the GPU stopped processing"),
    48: _fatal("a double-bit ECC error"),
    54: _fatal("auxiliary power is not connected"),
    60: _application("the video processor raised an exception"),
    62: _fatal("an internal microcontroller halted"),
    63: _handled("a bad memory row or page was set aside"),
    64: _fatal("a bad memory row or page could not be set aside"),
    69: _application("the graphics engine was given an illegal command"),
    74: _fatal("an NVLink error"),
    78: _handled("a virtual GPU could not start"),
    79: _fatal("the GPU fell off the bus"),
    80: _application("the GPU received corrupt data"),
    92: _handled("a high rate of single-bit ECC errors"),
    93: _notice("the InfoROM was written more often than it is meant to be"),
    94: _handled("a memory error, confined to one job"),
    95: _fatal("a memory error that was not confined to one job"),
    108: _application("an address on a peer could not be translated"),
    109: _fatal("a context switch timed out", provokable=True),
    110: _fatal("a security fault"),
    119: _fatal("the GSP firmware did not answer in time"),
    120: _fatal("the GSP firmware failed"),
    121: _handled("a corrected error on the link between CPU and GPU"),
    136: _fatal("a link failed to train"),
    137: _application("an access over NVLink that was not permitted"),
    140: _fatal("an ECC error that could not be recovered"),
    141: _notice("an error on CUDA's fast path"),
    142: _handled("an error in a video encoder", provokable=True),
    143: _fatal("the GPU failed to initialise"),
    # Only the kernel log says whether these are fatal; the driver's recovery action follows suit.
    **dict.fromkeys(range(144, 151), _handled("an NVLink 5 error")),
    145: _handled("an NVLink 5 error", provokable=True),  # as by an access to a peer that has gone
    151: _handled("encryption keys could not be rotated", provokable=True),
    154: _application("the driver changed its advice on recovery"),
    155: _fatal("an NVLink error that software raised", provokable=True),
    156: _fatal("a faulty part of the GPU was retired"),
    157: _notice("a faulty part of the GPU could not be retired"),
    158: _fatal("a fatal timeout"),
    159: _handled("an error on the link between CPU and GPU", provokable=True),
    160: _notice("a memory channel was retired"),
    161: _notice("a memory channel could not be retired"),
    162: _notice("power smoothing is on again"),
    163: _handled("power smoothing is off"),
    164: _handled("the power smoothing circuit is nearly worn out"),
    165: _handled("the power smoothing circuit is worn out"),
    **dict.fromkeys((166, 170), _handled("an error on an encrypted NVLink")),
    167: _fatal("a fatal PCIe timeout"),
    168: _handled("the GPU has less memory than it should"),
    169: _fatal("the SEC2 security processor halted"),
    171: _fatal("an uncorrectable error in DRAM"),
    172: _fatal("an uncorrectable error in SRAM"),
    173: _fatal("a fatal failure of the link between CPU and GPU"),
    175: _fatal("a failure of the memory subsystem"),
}
# An unknown code warns, and must never drain a node.
_UNKNOWN = XidMeaning("an error that gpumond does not know", "unknown", False)


def explain(code: int) -> XidMeaning:
    return _XIDS.get(code, _UNKNOWN)


_RESET_CAUSES = {64: "remap_failed", 95: "uncontained_ecc", 140: "uncontained_ecc"}
_CONTAINED_ECC = 94


def cause_of(code: int, action: Action, proven: bool = False) -> str:
    """The cause of its finding. It is `proven` once no single user's program can explain it."""
    xid = explain(code)
    if action == "drain" or (action == "recur" and proven):
        return _RESET_CAUSES.get(code, "xid_reset")
    if not proven and (xid.provokable or action == "recur"):
        return "xid_of_job"
    return "ecc" if code == _CONTAINED_ECC else "xid_unknown" if xid.origin == "unknown" else "xid"


def _codes(text: str) -> frozenset[int]:
    return frozenset(map(whole_number(1, 999), text.replace(",", " ").split()))


@dataclass(frozen=True)
class XidActions:
    """The site's exceptions. A code in two lists gets the first one's action."""

    drain: frozenset[int] = setting("", _codes, "XIDs that are critical, and drain, at once")
    recur: frozenset[int] = setting(
        "",
        _codes,
        "XIDs that warn, and are critical once they recur under another user's job or the driver"
        " asks for a reset",
    )
    warn: frozenset[int] = setting("", _codes, "XIDs that only warn")
    ignore: frozenset[int] = setting("", _codes, "XIDs that are only counted and logged")

    def of(self, code: int) -> Action:
        actions: tuple[Action, ...] = "drain", "recur", "warn", "ignore"
        return next((one for one in actions if code in getattr(self, one)), explain(code).action)
