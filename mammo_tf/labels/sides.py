"""Multilingual parsing of laterality values, and detection of unassigned laterality columns."""

import re
import unicodedata

from mammo_tf.labels.classes import MISSING_VALUES, normalize_text
from mammo_tf.labels.sheet import Row, Sheet
from mammo_tf.reading.header import BOTH_SIDES


def _fold_text(text: str) -> str:
    letters = unicodedata.normalize("NFKD", normalize_text(text).replace("ø", "o").replace("\u0131", "i"))
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def _compile_alternatives(stems: str) -> re.Pattern[str]:
    return re.compile("|".join(map(_fold_text, stems.split())))


_LEFT = _compile_alternatives(
    "l lt lft left li links? linke[rs]? gauche izq izquierd[oa] esq esquerd[oa] esquerra? sx sn sin "
    "sinistr[oa] sinister vänster venstre vasen vasak vinstri lew[ayo] lev[áýoiaé] lijev[aoi] ľav[áý] bal "
    "sol stânga? kairė kreis[āa] majtas? kiri trái kushoto лев.{0,3} слева лів.{0,3} ляв.? αριστερ.{1,2} "
    "左.{0,3} 좌.{0,3} 왼쪽 يسار (ال)?[اأ]يسر שמאל چپ बाएं बायां ซ้าย"
)
_RIGHT = _compile_alternatives(
    "r rt rgt right re rechts? rechte[rs]? droite? dcha der derech[oa] dir direit[oa] dreta? dx dex dxt "
    "destr[oa] dexter höger højre høyre oikea parem hægri praw[ayo] prav[áýoiaé] desn[aoi] jobb sağ "
    "dreapta drept dešinė lab[āa] djathtas? kanan phải kulia прав.{0,3} справа дясн.? десн.? δεξι.{1,2} "
    "右.{0,3} 우.{0,3} 오른쪽 يمين (ال)?[اأ]يمن ימין راست दाएं दायां ขวา"
)
_BOTH = _compile_alternatives(
    "b both bilat.* beide.* beidseit.* bds ambos ambas entramb[ie] obie oba båda begge "
    "двусторон.* 双.? 両.? 양.{0,3}"
)
_SIDE_PATTERNS = (("L", _LEFT), ("R", _RIGHT), (BOTH_SIDES, _BOTH))
_BREAST = re.compile(r"\b(breasts?|side[d]?|brust|mamma|mama|sein|seno|borst)\b")
_MAX_SAMPLED_ROWS = 2000
_QUADRANT = re.compile(r"\b([lr])[ul][oi]q\b")
_SIDE_HEADING = re.compile(
    r"\b(sides?(?! effect)|sida|cote|lado|lato|costat|kant|puoli|oldal|partea|taraf|sisi|stran[ae]|strona)\b|"
    r"lateral(?!\b)|seite\b|zijde|сторон|πλευρ|左右|侧|側|좌우|"
    r"^((affected|cancer|lesion|tumou?r|index|which) )?(breast|brust|mamm?a|sein|seno|borst|lat)$"
)
# Initials in French, Spanish, Portuguese, Italian or Latin, Scandinavian, Polish, Finnish and Russian.
_INITIALS = ("gd", "id", "ed", "sd", "vh", "lp", "vo", "лп", "ld")


def parse_side(text: str) -> str | None:
    """Parse `text` as "L", "R" or BOTH_SIDES. Return "" for a missing value, and None for other text."""
    if normalize_text(text) in (*MISSING_VALUES, "none", "unknown"):
        return ""
    words = re.findall(r"[^\s/,+&.()_-]+", _BREAST.sub("", _fold_text(text)))
    sides = [
        next((side for side, pattern in _SIDE_PATTERNS if pattern.fullmatch(word)), None)
        for word in words
        if word not in ("and", "und")
    ]
    if not sides or None in sides:
        return None
    return sides[0] if len(set(sides)) == 1 else BOTH_SIDES


def search_side(text: str) -> str | None:
    """Parse `text` like `parse_side`, but also find one side within text such as "left UOQ" or "RUOQ"."""
    if (side := parse_side(text)) is not None:
        return side
    words = re.findall(r"\w{4,}|\b[lr]t?\b", _QUADRANT.sub(r"\1", _fold_text(text)))
    sides = {parse_side(word) for word in words} & {"L", "R"}
    return sides.pop() if len(sides) == 1 else None


def get_row_side(row: Row) -> str:
    """Return the laterality of `row`: "L", "R", BOTH_SIDES or ""."""
    if (side := parse_side(row["laterality"])) is None:
        raise row.create_error("laterality", "it must be L, R, both or empty")
    return side


def _split_heading(column: str) -> str:
    return _fold_text(re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", column))


def is_unilateral_heading(column: str) -> bool:
    """Return whether the heading `column` refers to one breast, as `left_birads` does."""
    words = [word for word in _split_heading(column).split() if len(word) > 3 or word in ("l", "r")]
    return len(set(map(parse_side, words)) & {"L", "R"}) == 1


def is_side_column(sheet: Sheet, column: str) -> bool:
    """Return whether the heading or the values of `column` suggest that it holds lateralities."""
    sampled_rows = sheet.rows[:: len(sheet.rows) // _MAX_SAMPLED_ROWS + 1]
    values = {_fold_text(row[column]) for row in sampled_rows} - set(MISSING_VALUES)
    if not values:
        return False
    sides = [search_side(value) for value in values]
    has_only_side_words = values <= {"left", "right"}
    has_side_words = has_only_side_words or ({"L", "R"} <= set(sides) and sides.count(None) <= len(sides) / 2)
    has_side_initials = any(set(pair) <= values <= {*pair, "b"} for pair in _INITIALS)
    return has_side_words or has_side_initials or bool(_SIDE_HEADING.search(_split_heading(column).strip()))
