"""A token tree whose nodes lie in pages, since a GPU's attention kernel reads its keys a page at a time."""

from sapwood.core.tree import ROOT, TokenTree
from sapwood.model.sparse import TILE

PAGE = TILE  # nodes


class PagedTree(TokenTree):
    """A page holds a stretch of one path, from its first place on. So any path uses a prefix of each page.

    A node follows its parent in the same page if that place is free, and otherwise opens a new page.
    """

    # A new path opens a page where it branches off, and may leave its last page nearly empty.
    room_to_branch = 2 * PAGE

    def __init__(self) -> None:
        self._filled: list[int] = []  # by page
        self._free_pages: list[int] = []
        super().__init__()

    @property
    def room_taken(self) -> int:
        return (len(self._filled) - len(self._free_pages)) * PAGE

    def _take_number(self, parent: int) -> int:
        page, place = divmod(parent, PAGE)
        if parent == ROOT or not self._filled[page] == place + 1 < PAGE:
            page = self._open_page()
        self._filled[page] += 1
        return page * PAGE + self._filled[page] - 1

    def _free_number(self, node: int) -> None:
        page = node // PAGE
        self._filled[page] -= 1  # a leaf is the last of its page
        if not self._filled[page]:
            self._free_pages.append(page)

    def _open_page(self) -> int:
        if self._free_pages:
            return self._free_pages.pop()
        self._filled.append(0)
        self._add_numbers(PAGE)
        return len(self._filled) - 1
