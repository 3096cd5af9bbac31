"""Telling whether a word or two beside a number are English, as "Question 4" is and "Preis: 5 €" is not."""

# The detector cannot tell that these are English, since they are short or other languages have the like of them.
_COMMON_WORDS = frozenset(
    """a about act add after age ago am an and approx are at average balance before between book box bus buy by call
    car card case cat chapter class code cost count cup daily date day dial dog dose dr due each email end episode error
    every exit fax fee feet figure flight floor foot for from gate get go got grade had has have he hello hi hour i
    id in inch is it item last lesson level line lot max me mile min minute model month mr mrs ms my new no note now
    number of off ok old on only open option or order out over page paid part pay per phone pin plan please plus
    point price question ran rate room round route row rule run say scene score season seat second section see set
    she size slide stage station step stop take tax tea tel temperature test the ticket time tip to top total track
    try turn type under unit up use value version volume wait was we week won year yes you zip zone january jan
    february feb march april apr may june july august aug september sep sept october oct november nov december dec
    mon tue wed thu fri sat sun mar jun jul billion million fine good just okay right sorry sure text yeah
    i'm it's that's you're""".split()
)
# The detector's lead of another language over English must be under these.
_MAX_LEAD_OF_ONE_WORD = 1.5
_MAX_LEAD_OF_SEVERAL = -0.5
_MAX_LEAD_OF_COMMON_WORDS = 9.0
_MIN_LETTERS = 5


def is_english_label(words: list[str], lead: float) -> bool:
    """Tell whether a few words are English. `lead` is by how much the detector prefers another language."""
    # Single letters and abbreviations in capitals, as in "B 12" and "GPU 0", are in no language.
    telling = {word.lower() for word in words if len(word) > 4 or (len(word) > 1 and not word.isupper())}
    if all(word in _COMMON_WORDS or word.removesuffix("s") in _COMMON_WORDS for word in telling):
        return lead < _MAX_LEAD_OF_COMMON_WORDS
    if len("".join(telling)) < _MIN_LETTERS:
        return False
    return lead < (_MAX_LEAD_OF_ONE_WORD if len(telling) == 1 else _MAX_LEAD_OF_SEVERAL)
