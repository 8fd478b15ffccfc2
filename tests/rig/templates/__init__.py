"""Writers of stand-ins for the families that ComfyUI's templates use, one to a file: tiny, or hollow at full size."""
