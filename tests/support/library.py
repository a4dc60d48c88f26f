"""A small sound world, in which tests plant faults."""

from sapwood import Claim, Template, World, tool

LEND = "INSERT INTO loans (book, member) VALUES (:book, :member)"
FREE = "SELECT id AS book, name AS member FROM books, members WHERE id > 6 AND name != 'Ann'"


class Library(World):
    instructions = "You work at a library."
    schema = """
        CREATE TABLE books (id INTEGER PRIMARY KEY, pages INT);
        CREATE TABLE members (name TEXT PRIMARY KEY);
        CREATE TABLE loans (
            id INTEGER PRIMARY KEY AUTOINCREMENT, book INT REFERENCES books, member TEXT REFERENCES members
        );
        CREATE TABLE log (entry TEXT);
        INSERT INTO members VALUES ('Ann'), ('Ben'), ('Cem');
    """
    ignored = ("log",)
    templates = (
        Template(
            "pages",
            rows="SELECT id AS book FROM books",
            request="How long is book {book}?",
            solution=["look {book}"],
            answer="SELECT pages FROM books WHERE id = :book",
        ),
        Template(
            "lend",
            rows=FREE,
            request="Lend {book} to {member}.",
            solution=["lend {book} {member}"],
            required=LEND,
        ),
        Template(
            "return",
            rows="SELECT book FROM loans",
            request="Book {book} is back.",
            solution=["take {book}"],
            required="DELETE FROM loans WHERE book = :book",
        ),
        Template(
            "lent already",
            rows="SELECT book, 'Ben' AS member FROM loans",
            request="Lend {book} to {member}.",
            solution=["look {book}"],
            forbidden="lend {book} {member}",
        ),
    )
    claims = (
        Claim("A book is lent once", never="SELECT book FROM loans GROUP BY book HAVING count(*) > 1"),
        Claim("Books have pages", never="SELECT id FROM books WHERE pages IS NULL"),
        Claim(
            "A loan is stored",
            actions=["lend 7 Cem"],
            holds="SELECT member = 'Cem' FROM loans WHERE book = 7",
        ),
        Claim("A lent book is not lent", actions=["lend 7 Ben"], refused="lend 7 Cem"),
        Claim("A loan shows", actions=["lend 7 Ben", "look 7"], shows="SELECT 'Ben', 107"),
        Claim("A return shows", actions=["take 1", "look 1"], hides="SELECT 'Ann'"),
    )

    def populate(self, db):
        db.executemany("INSERT INTO books VALUES (?, ?)", [(n, 100 + n) for n in range(1, 21)])
        db.execute("INSERT INTO loans (book, member) SELECT id, 'Ann' FROM books WHERE id < 5")

    @tool
    def look(self, book: int) -> str:
        self.rows("INSERT INTO log VALUES (?)", book)
        sql = "SELECT pages, member FROM books LEFT JOIN loans ON book = books.id WHERE books.id = ?"
        return "{pages} pages, lent to {member}.".format_map(self.row(sql, book, otherwise="No such book."))

    @tool
    def lend(self, book: int, member: str) -> None:
        self.rows("INSERT INTO loans (book, member) VALUES (?, ?)", book, member)
        if len(self.rows("SELECT 1 FROM loans WHERE book = ?", book)) > 1:
            raise ValueError("It is lent.")

    @tool
    def take(self, book: int) -> None:
        self.row("DELETE FROM loans WHERE book = ? RETURNING 1", book, otherwise="It is not lent.")
