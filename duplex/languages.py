"""The word lists of each language, for turn-taking. A language that is not here is judged by punctuation."""

from typing import NamedTuple


class Language(NamedTuple):
    """Each list is lower case, with a bar between entries."""

    # These only show that the user is listening. A word that could be an objection must not be here.
    backchannels: str = ""
    dangling: str = ""  # A sentence hardly ever ends with one of these, which include hesitations.
    usually_dangling: str = ""  # A question may end with one of these, but a statement hardly does.
    subordinating: str = ""  # A single clause that begins so is half a sentence.
    dictated: str = ""  # Digits, and the parts of an address.
    has_spaces: bool = True  # Otherwise an entry may be the end of a longer word.


LANGUAGES = {
    "en": Language(
        "yeah|yea|ya|yah|yay|yep|yup|yes|ok|okay|o.k|right|all right|alright|sure|i see|got it|cool|nice"
        "|great|good|wow|really|true|exactly|indeed|interesting|ahem|cough|hum|him",
        "a|an|the|my|your|our|their|and|or|but|because|if|whether|than|very|every|uh|uhh|um|umm|er|erm|i|i'm"
        "|of|to|at|with|into|between|as|which",
        "in|for|from|about|by|is|are|was|were|has|have|would|could|should|can|some|any|what|how|when|where"
        "|who|why|we|they",
        "if|when|because|although",
        "zero|oh|one|two|three|four|five|six|seven|eight|nine|dot|dash|slash|underscore",
    ),
    # "an", "aus", "ein" and "mit" end a sentence as parts of verbs, and "das" or "die" as pronouns.
    "de": Language(
        "ja|jaja|jo|ok|okay|genau|stimmt|richtig|gut|klar|alles klar|ach so|ach|verstehe|super|toll|echt",
        "und|oder|aber|weil|dass|wenn|ob|sondern|einem|einer|des|zum|zur|vom|im|am|beim|äh|ähm|öhm",
        "der|den|dem|eine|einen|mein|meine|für|von|ich",
        "wenn|weil|obwohl|falls",
        "null|eins|zwei|zwo|drei|vier|fünf|sechs|sieben|acht|neun|punkt|strich",
    ),
    "es": Language(
        "sí|si|ya|vale|ok|okay|claro|ajá|bueno|bien|de acuerdo|entiendo|ya veo|exacto|cierto|vaya|genial",
        "el|la|los|las|un|unos|unas|mi|tu|su|y|o|pero|porque|que|de|del|al|a|en|con|eh|em|pues",
        "una|por|para|es|son|como|cuando|donde|si",
        "si|cuando|porque|aunque",
        "cero|uno|dos|tres|cuatro|cinco|seis|siete|ocho|nueve|punto|guion|arroba",
    ),
    "fr": Language(
        "oui|ouais|ok|okay|d'accord|bien|bon|très bien|je vois|voilà|exactement|c'est ça|super|ah bon",
        "les|des|du|mon|ma|mes|ton|ta|et|ou|mais|parce que|que|qui|de|à|au|aux|dans|je|euh|heu|ben",
        "le|la|un|une|pour|avec|sur|est|sont|quand|comment|où|si",
        "si|quand|parce que|bien que",
        "zéro|un|deux|trois|quatre|cinq|six|sept|huit|neuf|point|tiret|arobase",
    ),
    "hi": Language(
        "हाँ|हां|हा|जी|अच्छा|ठीक|ठीक है|सही|हम्म|हूँ|हूं|बिल्कुल|ओके|वाह|ok|okay",
        "और|या|लेकिन|मगर|क्योंकि|कि|अगर|का|के|को|मतलब|उम्म|अं",
        "में|से|पर|तो|जो|मैं|मेरा|मेरी",
        "अगर|यदि|जब|क्योंकि",
        "शून्य|एक|तीन|चार|पाँच|पांच|छह|सात|आठ|नौ|डॉट",
    ),
    "zh": Language(
        "嗯|哦|噢|啊|对|對|是|是的|好|好的|行|明白|明白了|没错|沒錯|哈|ok|okay",
        "然后|然後|但是|可是|因为|因為|所以|如果|或者|而且|还有|還有|就是|呃",
        "那个|那個|这个|這個",
        "如果|因为|因為|虽然|雖然",
        "零|幺|一|二|三|四|五|六|七|八|九",
        has_spaces=False,
    ),
    "ja": Language(
        "うん|はい|ええ|そう|そうですね|そうだね|なるほど|へえ|へー|ふーん|ああ|あー|ok",
        "えーと|えっと|ええと|あの|あのー|その|けど|ので|そして|それで|でも|を",
        "が|は|に|と|から",
        "もし",
        "ゼロ|零|一|二|三|四|五|六|七|八|九|ドット",
        has_spaces=False,
    ),
    "ko": Language(
        "네|예|응|어|음|아|그래|그래요|맞아|맞아요|그렇구나|그렇군요|좋아요|오케이|ok",
        "그리고|그런데|근데|그래서|하지만|그러니까|왜냐하면|또는|음|어|그|저",
        "제가|내가|저는|나는",
        "만약|만일",
        "공|영|일|이|삼|사|오|육|칠|팔|구|점",
    ),
}
