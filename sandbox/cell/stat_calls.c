/* Modes, owners, times and attributes. Landlock has no right for them, so no change is let through.
 * Looks at them are for `learn`, and for root's child in a tree that only its owner may enter. */
#include <sys/xattr.h>

#include "broker.h"
#include "kernel.h"

enum { MAX_ATTRIBUTE = 1 << 16 };

static unsigned how_to_find(const struct call *call) {
    return (call->flags & AT_SYMLINK_NOFOLLOW ? 0 : FOLLOW) |
           (call->flags & AT_EMPTY_PATH ? EMPTY_PATH : 0);
}

/* 0 if the child may change that file, which is then open in `place`. */
static long check_change(const struct call *call, bool by_descriptor, struct place *place) {
    if (by_descriptor && call->folder == AT_FDCWD)
        return call->has_path ? -EFAULT : -EBADF;
    long error = by_descriptor ? locate_descriptor(call, call->folder, place)
                               : locate(call, call->folder, call->path, how_to_find(call), place);
    if (error)
        return error;
    mode_t found = place->status.st_mode;
    if (found && !place->status.st_nlink && place->file >= 0)
        return 0;
    struct verdict verdict;
    judge(place, false, &verdict);
    if (found || !may(&verdict, WRITE))
        note(call, "alter", WRITE, place, &verdict);
    if (!found)
        return why_absent(place);
    if (place->has_slash && !S_ISDIR(found))
        return -ENOTDIR;
    if (!may(&verdict, WRITE) || (plan.private && (S_ISCHR(found) || S_ISBLK(found))))
        return -EACCES;
    return file_of(place) < 0 ? -errno : touch(place);
}

long on_chmod(const struct call *call) {
    PLACE(place);
    long error = check_change(call, !call->has_path, &place);
    return error ? error : or_errno(chmod(link_to(place.file).path, call->mode & 07777));
}

long on_chown(const struct call *call) {
    PLACE(place);
    long error = check_change(call, !call->has_path, &place);
    if (error)
        return error;
    return or_errno(fchownat(place.file, "", (uid_t)call->user, (gid_t)call->group, AT_EMPTY_PATH));
}

/* `unit` is the nanoseconds in one of the fractions that it gives; 0 if it gives none. */
static long set_times(const struct call *call, long unit) {
    PLACE(place);
    long given[4] = {0};
    size_t size = unit ? sizeof given : sizeof given / 2;
    long error = call->buffer ? read_memory(call, call->buffer, given, size) : 0;
    if (error < 0 || (error = check_change(call, !call->path, &place)))
        return error;
    if (unit && (given[1] != (int)given[1] || given[3] != (int)given[3]))
        return -EINVAL;
    struct timespec times[] = {{given[0], given[1] * unit}, {given[unit ? 2 : 1], given[3] * unit}};
    return or_errno(utimensat(place.file, "", call->buffer ? times : NULL, AT_EMPTY_PATH));
}

long on_utime(const struct call *call) {
    return set_times(call, 0);
}

long on_utimes(const struct call *call) {
    return set_times(call, 1000);
}

long on_utimens(const struct call *call) {
    return set_times(call, 1);
}

static long check_attribute(const struct call *call, char *name, struct place *place) {
    long error = read_string(call, call->name, name, NAME_MAX + 1);
    if (error < 0)
        return error == -ENAMETOOLONG ? -ERANGE : error;
    return check_change(call, !call->has_path, place);
}

long on_setxattr(const struct call *call) {
    static char value[MAX_ATTRIBUTE];
    PLACE(place);
    char name[NAME_MAX + 1];
    size_t size = (size_t)call->size;
    long error = size > sizeof value ? -E2BIG : read_memory(call, call->buffer, value, size);
    if (error < 0 || (error = check_attribute(call, name, &place)))
        return error;
    return or_errno(setxattr(link_to(place.file).path, name, value, size, (int)call->mode));
}

long on_removexattr(const struct call *call) {
    PLACE(place);
    char name[NAME_MAX + 1];
    long error = check_attribute(call, name, &place);
    return error ? error : or_errno(removexattr(link_to(place.file).path, name));
}

/* 0 if the broker has to answer, about a file that is then open in `place`. */
static long check_look(const struct call *call, struct place *place, struct verdict *verdict) {
    if (!(plan.learns || plan.helps_root || may_be_redirected(call)) ||
        locate(call, call->folder, call->path, how_to_find(call) & FOLLOW, place))
        return CONTINUE;
    judge(place, false, verdict);
    note_look(place, verdict);
    note_miss(place, verdict);
    if (!place->is_redirected &&
        !(verdict->region.marks & FOREIGN && verdict->region.rights & VISIBLE))
        return CONTINUE;
    if (!place->status.st_mode)
        return why_absent(place);
    if (place->has_slash && !S_ISDIR(place->status.st_mode))
        return -ENOTDIR;
    return file_of(place) < 0 ? -errno : 0;
}

long on_access(const struct call *call) {
    PLACE(place);
    struct verdict verdict;
    long result = check_look(call, &place, &verdict);
    if (result)
        return result;
    if (!(verdict.region.marks & FOREIGN))
        return or_errno(access(link_to(place.file).path, (int)call->mode));
    unsigned needs = (call->mode & R_OK ? READ : 0) | (call->mode & W_OK ? WRITE : 0);
    return may(&verdict, needs) && (!(call->mode & X_OK) || place.status.st_mode & 0111) ? 0
                                                                                         : -EACCES;
}

long on_stat(const struct call *call) {
    PLACE(place);
    struct verdict verdict;
    long result = check_look(call, &place, &verdict);
    return result ? result : write_memory(call, call->buffer, &place.status, sizeof place.status);
}

long on_statx(const struct call *call) {
    PLACE(place);
    struct verdict verdict;
    struct extended_status status = {0};
    long result = check_look(call, &place, &verdict);
    if (!result)
        result = or_errno(sys_statx(place.file, (unsigned)call->mode, &status));
    return result ? result : write_memory(call, call->buffer, &status, sizeof status);
}

long on_readlink(const struct call *call) {
    PLACE(place);
    struct verdict verdict;
    char target[PATH_MAX];
    long result = check_look(call, &place, &verdict);
    if (result || !S_ISLNK(place.status.st_mode) || (int)call->size <= 0)
        return result ? result : -EINVAL;
    size_t room = (int)call->size < PATH_MAX ? (size_t)(int)call->size : sizeof target;
    long length = or_errno(readlinkat(place.file, "", target, room));
    result = length < 0 ? length : write_memory(call, call->buffer, target, (size_t)length);
    return result ? result : length;
}
