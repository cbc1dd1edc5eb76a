"""What the driver's XID codes mean, and whose fault they are."""

from typing import Literal, NamedTuple


class XidMeaning(NamedTuple):
    meaning: str
    # Firmware counts as hardware. A notice is what NVIDIA's catalog says to ignore.
    origin: Literal["hardware", "application", "notice", "unknown"]
    needs_reset: bool

    @property
    def is_fault(self) -> bool:
        """Whether operators should hear of it."""
        return self.origin in ("hardware", "unknown")


def _application(meaning: str) -> XidMeaning:
    return XidMeaning(meaning, "application", False)


def _notice(meaning: str) -> XidMeaning:
    return XidMeaning(meaning, "notice", False)


def _handled(meaning: str) -> XidMeaning:
    return XidMeaning(meaning, "hardware", False)


def _fatal(meaning: str) -> XidMeaning:
    return XidMeaning(meaning, "hardware", True)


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
    109: _fatal("a context switch timed out"),
    110: _fatal("a security fault"),
    119: _fatal("the GSP firmware did not answer in time"),
    120: _fatal("the GSP firmware failed"),
    121: _handled("a corrected error on the link between CPU and GPU"),
    136: _fatal("a link failed to train"),
    137: _application("an access over NVLink that was not permitted"),
    140: _fatal("an ECC error that could not be recovered"),
    141: _notice("an error on CUDA's fast path"),
    142: _handled("an error in a video encoder"),
    143: _fatal("the GPU failed to initialise"),
    # Only the kernel log says whether these are fatal; the driver's recovery action follows suit.
    **dict.fromkeys(range(144, 151), _handled("an NVLink 5 error")),
    151: _handled("encryption keys could not be rotated"),
    154: _application("the driver changed its advice on recovery"),
    155: _fatal("an NVLink error that software raised"),
    156: _fatal("a faulty part of the GPU was retired"),
    157: _notice("a faulty part of the GPU could not be retired"),
    158: _fatal("a fatal timeout"),
    160: _notice("a memory channel was retired"),
    161: _notice("a memory channel could not be retired"),
    162: _notice("power smoothing is on again"),
    167: _fatal("a fatal PCIe timeout"),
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
