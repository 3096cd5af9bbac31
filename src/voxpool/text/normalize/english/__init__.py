"""English. Its rules apply in the order in which they are listed here."""

from voxpool.text.normalize.english.amounts import AMOUNT_RULES
from voxpool.text.normalize.english.codes import CODE_RULES
from voxpool.text.normalize.english.dates import DATE_RULES, DAY_FIRST_RULES, date
from voxpool.text.normalize.english.numerals import digits, ordinal, quantity
from voxpool.text.normalize.english.signs import SIGN_RULES
from voxpool.text.normalize.english.words import ADDRESS_SIGNS, WORD_RULES
from voxpool.text.normalize.rules import LanguageRules

ENGLISH = LanguageRules(
    code="en",
    word_rules=WORD_RULES,
    number_rules=[CODE_RULES, DATE_RULES, AMOUNT_RULES, SIGN_RULES],
    regional_rules=dict.fromkeys("au gb ie in nz sg uk za".split(), DAY_FIRST_RULES),
    say_digit=digits,
    say_cardinal=quantity,
    say_ordinal=lambda text: ordinal(int(text.replace(",", ""))),
    say_date=date,
    address_signs=ADDRESS_SIGNS,
)
