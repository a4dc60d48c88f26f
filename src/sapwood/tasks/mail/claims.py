"""The rules that the mail service claims to keep."""

from sapwood.worlds.definitions import Claim

# Ada is signed in. She owns 901, writes in 902 and in the locked 903, reads 904, and is not in 905.
_SETUP = """
    INSERT INTO users VALUES ('Ada'), ('Bo'), ('Cy');
    UPDATE signed_in SET user = 'Ada';
    INSERT INTO threads
    VALUES (901, 'tea', 0), (902, 'cake', 0), (903, 'jam', 1), (904, 'pie', 0), (905, 'gift', 0);
    INSERT INTO members SELECT id, 'Bo', iif(id = 901, 'writer', 'owner'), 0, 1 FROM threads WHERE id > 900;
    INSERT INTO members (thread, user, role)
    VALUES (901, 'Ada', 'owner'), (902, 'Ada', 'writer'), (903, 'Ada', 'writer'), (904, 'Ada', 'reader');
"""


def _claim(says: str, *actions: str, **checks: str) -> Claim:
    return Claim(says, setup=_SETUP, actions=actions, **checks)


def _membership(user: str, condition: str) -> str:
    return f"SELECT {condition} FROM members WHERE thread = 901 AND user = '{user}'"


CLAIMS = (
    Claim(
        "Every thread has one owner",
        never="SELECT id FROM threads "
        "WHERE (SELECT count(*) FROM members WHERE thread = id AND role = 'owner') != 1",
    ),
    Claim("One user is signed in", never="SELECT count(*) AS users FROM signed_in HAVING users != 1"),
    Claim("No message is empty", never="SELECT id FROM messages WHERE body = ''"),
    _claim(
        "The inbox has the user's threads, and no others",
        "inbox",
        shows="VALUES (901), (904)",
        hides="SELECT 905",
    ),
    _claim("So has a search", "search i", shows="SELECT 904", hides="VALUES (905), (901)"),
    _claim("Another's thread cannot be read", refused="read 905"),
    _claim("Nor can its members", refused="members 905"),
    _claim(
        "Reading marks a thread as read",
        "read 901",
        "search tea",
        hides="SELECT 'unread'",
        holds=_membership("Ada", "NOT unread"),
    ),
    _claim(
        "A reply is in the thread", "reply 902 Yes please", "read 902", shows="SELECT 'Ada', 'Yes please'"
    ),
    _claim(
        "A reply brings the thread back for the others",
        "reply 901 Yes",
        holds=_membership("Bo", "unread AND NOT archived"),
    ),
    _claim("A reader cannot reply", refused="reply 904 Yes"),
    _claim(
        "Nobody replies in a locked thread",
        "lock 901",
        refused="reply 901 Yes",
        holds="SELECT locked FROM threads WHERE id = 901",
    ),
    _claim(
        "Unlocking allows it again",
        "lock 901",
        "unlock 901",
        "reply 901 Yes",
        holds="SELECT count(*) FROM messages WHERE thread = 901",
    ),
    _claim("Only the owner locks", refused="lock 902"),
    _claim("Only the owner unlocks", refused="unlock 903"),
    _claim(
        "A new member is listed",
        "share 901 Cy reader",
        "members 901",
        shows="SELECT 'Cy', 'reader'",
        holds=_membership("Cy", "role = 'reader'"),
    ),
    _claim("Sharing changes a role", "share 901 Bo reader", holds=_membership("Bo", "role = 'reader'")),
    _claim("Only the owner shares", refused="share 902 Cy reader"),
    _claim("The owner keeps their role", refused="share 901 Ada reader"),
    _claim(
        "Someone removed is not listed",
        "remove 901 Bo",
        "members 901",
        hides="SELECT 'Bo'",
        holds=_membership("Bo", "count(*) = 0"),
    ),
    _claim("Only the owner removes", refused="remove 902 Bo"),
    _claim("Whoever leaves cannot read on", "leave 902", refused="read 902"),
    _claim("The owner cannot leave", refused="leave 901"),
    _claim(
        "An archived thread is not in the inbox",
        "archive 901",
        "inbox",
        hides="SELECT 901",
        holds=_membership("Ada", "archived"),
    ),
    _claim("A search still finds it", "archive 901", "search tea", shows="SELECT 901"),
    _claim(
        "A new thread has its two members",
        "start Cy lunch today",
        "members 906",
        shows="SELECT 'Ada', 'Cy'",
        holds="SELECT subject = 'lunch today' FROM threads WHERE id = 906",
    ),
)
