/* The calls that start a program.
 *
 * The kernel itself opens a program, so the broker cannot do that for the child, and no rule can be
 * added once the run has begun. Where a folder has no rule to read, set-up makes blank files that
 * have one each. A new program moves into one of them when it is started.
 */
#include <sys/sendfile.h>

#include "broker.h"
#include "kernel.h"
#include "setup.h"

enum { BLANKS_PER_DISK = 128, MAX_BLANKS = 4 * BLANKS_PER_DISK };

static struct blank {
    /* Open for writing until it is first used, and then only held. */
    int file;
    struct stat status;
    /* The program's name, and when it was last started. 0 if it never was. */
    char *path;
    int64_t used_at;
    /* A second name, in the private folder, lets it be used again after the program is deleted. */
    bool has_spare_name;
} blanks[MAX_BLANKS];
static size_t blank_count;

void make_blanks(const char *folder, int ruleset) {
    struct stat status;
    if (lstat(folder, &status) < 0)
        return;
    for (size_t at = 0; at < blank_count; at++)
        if (blanks[at].status.st_dev == status.st_dev)
            return;
    for (int made = 0; made < BLANKS_PER_DISK && blank_count < MAX_BLANKS; made++) {
        struct blank *blank = &blanks[blank_count];
        blank->file = open_exact(AT_FDCWD, folder, O_TMPFILE | O_WRONLY, 0600);
        /* Not every file system has them. A new program there is denied. */
        if (blank->file < 0 || fstat(blank->file, &blank->status) < 0)
            return;
        allow(ruleset, blank->file, S_IFREG, READ | EXECUTE);
        blank_count++;
    }
}

static bool copy_file(int from, int to) {
    struct stat status;
    if (fstat(from, &status) < 0 || ftruncate(to, 0) < 0)
        return false;
    for (off_t done = 0; done < status.st_size;)
        if (sendfile(to, from, &done, (size_t)(status.st_size - done)) <= 0)
            return false;
    return fchmod(to, status.st_mode & 0777) == 0 &&
           futimens(to, (struct timespec[]){status.st_atim, status.st_mtim}) == 0;
}

/* Gives the blank's program an ordinary file, if it still has its name. */
static bool move_out(const struct call *call, struct blank *blank, int content) {
    PLACE(place);
    struct entry_name draft;
    if (spell(call, AT_FDCWD, blank->path, &place) || resolve(call, AS_ENTRY, &place) ||
        !is_same_file(&place.status, &blank->status))
        return true;
    CLOSED int copy = openat(folder_of(&place), ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, 0600);
    if (copy < 0 || !copy_file(content, copy) || link_as_draft(copy, place.folder, &draft) < 0)
        return false;
    return renameat(place.folder, draft.text, place.folder, last_name(&place)) == 0;
}

/* Opens a blank to be written, and links it into `folder` as `draft`. One that was used before must
 * be open nowhere, which a lease tells, and must have no name left that the child knows. */
static int take_blank(const struct call *call, struct blank *blank, int folder,
                      struct entry_name *draft) {
    if (!blank->used_at)
        return link_as_draft(blank->file, folder, draft) < 0 ? -1 : dup(blank->file);
    CLOSED int file = open(link_to(blank->file).path, O_RDWR | O_CLOEXEC);
    if (file < 0 || fcntl(file, F_SETLEASE, F_WRLCK) < 0 || link_as_draft(file, folder, draft) < 0)
        return -1;
    struct stat status;
    if (move_out(call, blank, file) && fstat(file, &status) == 0 &&
        status.st_nlink == 1U + blank->has_spare_name)
        return take(&file);
    unlinkat(folder, draft->text, 0);
    return -1;
}

static bool move_in(const struct call *call, struct blank *blank, struct place *place) {
    struct entry_name draft;
    CLOSED int program = open_exact(AT_FDCWD, place->path, O_RDONLY | O_NONBLOCK, 0);
    CLOSED int file = program < 0 ? -1 : take_blank(call, blank, folder_of(place), &draft);
    if (file < 0)
        return false;
    if (!blank->used_at) {
        char spare[PATH_MAX];
        blank->has_spare_name =
            plan.private &&
            format(spare, sizeof spare, "%s/blank-%d", plan.private, (int)(blank - blanks)) &&
            linkat(AT_FDCWD, link_to(file).path, AT_FDCWD, spare, AT_SYMLINK_FOLLOW) == 0;
        close(blank->file);
        blank->file = open(link_to(file).path, O_PATH | O_CLOEXEC);
    }
    free(blank->path);
    blank->path = strdup(place->path);
    blank->used_at = microseconds();
    if (blank->path && copy_file(program, file) && touch(place) == 0 &&
        renameat(place->folder, draft.text, place->folder, last_name(place)) == 0)
        return true;
    unlinkat(place->folder, draft.text, 0);
    return false;
}

/* One that was never used is taken first, and then the one that was started longest ago. */
static void give_a_rule(const struct call *call, struct place *place) {
    bool was_tried[MAX_BLANKS] = {false};
    for (;;) {
        struct blank *oldest = NULL;
        for (struct blank *one = blanks; one < blanks + blank_count; one++) {
            if (is_same_file(&one->status, &place->status)) {
                one->used_at = microseconds();
                return;
            }
            if (one->status.st_dev == place->status.st_dev && !was_tried[one - blanks] &&
                (one->path || !one->used_at) && (!oldest || one->used_at < oldest->used_at))
                oldest = one;
        }
        if (!oldest)
            emit((struct record){"no blank", .text = place->path});
        if (!oldest || move_in(call, oldest, place))
            return;
        was_tried[oldest - blanks] = true;
    }
}

long on_exec(const struct call *call) {
    static bool has_started;
    bool is_first = !has_started;
    has_started = true;
    PLACE(place);
    char spelled[PATH_MAX];
    long error = read_string(call, call->path, spelled, sizeof spelled);
    if (error == 0 && call->flags & AT_EMPTY_PATH)
        format(spelled, sizeof spelled, "/proc/self/fd/%ld", call->folder);
    if (error < 0 || spell(call, call->folder, spelled, &place))
        return CONTINUE;
    format(spelled, sizeof spelled, "%s", place.path);
    if (resolve(call, call->flags & AT_SYMLINK_NOFOLLOW ? 0 : FOLLOW, &place))
        return CONTINUE;

    mode_t found = place.status.st_mode;
    struct verdict verdict;
    judge(&place, false, &verdict);
    if (!is_first && strcmp(place.path, "/proc") != 0)
        note_start(spelled, &place, &verdict);
    if (found && verdict.refused & READ)
        return -EACCES;
    if (blank_count && S_ISREG(found) && found & 0111 && may(&verdict, READ | WRITE | EXECUTE) &&
        !has_rule_to_read(&verdict) && !is_claimed(&place.status))
        give_a_rule(call, &place);
    if (!is_first && found && plan.counts_execs)
        emit_now((struct record){.kind = "count"}, -1, true);
    return start_at(call, &place);
}
