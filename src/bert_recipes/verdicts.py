"""Puts a paired comparison into plain words, for the console, the report and the model card."""

IN_WORDS = {
    "better": "better, beyond the noise",
    "worse": "worse, beyond the noise",
    "within_noise": "within the noise",
}
