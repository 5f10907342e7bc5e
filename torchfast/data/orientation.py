"""EXIF orientations: how a photo's stored pixels are turned to show it upright."""

import struct

from torchfast.common._extras import needing

with needing("data"):
    from PIL import ExifTags, Image

TAG, UPRIGHT = ExifTags.Base.Orientation, 1
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SWAPS_SIDES = 5, 6, 7, 8
_INVERSES = {6: 8, 8: 6}  # each of the others undoes itself


def orientation_of(picture: object) -> int:
    """Returns the EXIF orientation, 1 to 8. An array, or a missing or bad tag, gives UPRIGHT."""
    if not isinstance(picture, Image.Image):
        return UPRIGHT
    try:
        orientation = picture.getexif().get(TAG)
    except (SyntaxError, ValueError, struct.error):
        return UPRIGHT
    return int(orientation) if orientation in _TRANSPOSES else UPRIGHT


def to_upright(picture: Image.Image, orientation: int) -> Image.Image:
    """Turns a picture upright. A turned copy has no metadata, so nothing turns it again."""
    if orientation == UPRIGHT:
        return picture
    turned = picture.transpose(_TRANSPOSES[orientation])
    turned.info = {}
    return turned


def to_stored(picture: Image.Image, orientation: int) -> Image.Image:
    """Turns an upright picture back into the pixels of a file with this EXIF `orientation`."""
    return to_upright(picture, _INVERSES.get(orientation, orientation))


def untagged_mask_orientation(
    size: tuple[int, ...], stored_size: tuple[int, int], photo: int, setting: str | None
) -> int:
    """Returns the EXIF orientation to apply to a segmentation mask that has no EXIF tag.

    That is `photo`, its photo's orientation, if `setting` is "stored", and upright if "upright".
    Without a `setting` it is inferred from the mask's `size` and the photo's `stored_size`, and
    ambiguous sizes raise ValueError.
    """
    if setting is not None:
        return photo if setting == "stored" else UPRIGHT
    if photo == UPRIGHT:
        return UPRIGHT
    if photo in _SWAPS_SIDES and stored_size[0] != stored_size[1]:
        return photo if size == stored_size else UPRIGHT
    raise ValueError(
        f"the photo has the EXIF orientation {photo}, and the sizes cannot tell how its mask was "
        'drawn. Set mask_orientation to "upright" if it was drawn on the photo as a viewer shows '
        'it, or to "stored" if on the stored pixels; give a transform an upright photo and mask'
    )
