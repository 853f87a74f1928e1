"""Seeded random programs on the GPU, one family of ops each. Tracing them yields calls to measure."""

from op_cases import attention, catalogue, convolution, general, recurrent, uncommon

FAMILIES = {
    **attention.FAMILIES,
    **catalogue.FAMILIES,
    **convolution.FAMILIES,
    **general.FAMILIES,
    **recurrent.FAMILIES,
    **uncommon.FAMILIES,
}
