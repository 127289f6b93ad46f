/* Has a secret that appeared or was replaced from outside covered by a mount again. */
#include "broker.h"
#include "kernel.h"

enum { MAX_COVERS = 10000 };

static int keeper = -1;

void start_fences(int channel) {
    keeper = channel;
}

static bool is_covered(const char *path) {
    struct extended_status status = {0};
    CLOSED int file = open_exact(AT_FDCWD, path, O_PATH | O_NOFOLLOW, 0);
    return file < 0 || sys_statx(file, 0, &status) < 0 || status.attributes & IS_MOUNT_ROOT;
}

/* For a place that the child may not read as it is, though its Landlock rules may let it. */
void fence_again(const struct place *place, const struct verdict *verdict) {
    static int count;
    const struct node *exact = verdict->region.exact;
    bool is_fenced = verdict->match.flags & READ || (exact && verdict->region.folder_rights & READ);
    if (!(is_fenced || (exact && exact->redacted)) || may(verdict, WRITE) || plan.private ||
        is_covered(place->path) || rights_below(place->path) || count++ >= MAX_COVERS)
        return;
    char staged[16];
    if (exact && exact->redacted)
        format(staged, sizeof staged, "%d", exact->staged);
    else
        format(staged, sizeof staged, "%s", S_ISDIR(place->status.st_mode) ? "folder" : "file");
    struct message done = {0};
    if (send_record(keeper, (struct record){"cover", .text = place->path, .detail = staged}, 0, 0))
        receive(keeper, &done);
    forget(&done);
}
