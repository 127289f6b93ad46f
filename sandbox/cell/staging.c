/* What the broker does for a stage. It logs what each path was before the run first changed it,
 * which stage/touches.py reads, and it renames the folders that overlayfs will not. */
#include <dirent.h>
#include <sys/random.h>

#include "broker.h"
#include "kernel.h"
#include "setup.h"

enum { LOGGED_SLOTS = 1 << 16, MAX_DEPTH = 256 };

static int touches = -1;
/* Each is an overlay: the project, and a git directory outside it. */
static const char *layers[4];
static size_t layer_count;

void add_layer(int host, const char *layer, const char *log) {
    if (layer_count == COUNT(layers))
        fail(E2BIG, layer);
    layers[layer_count++] = layer;
    close_kept(&touches);
    touches = must(open_exact(host, log + 1, O_WRONLY | O_APPEND, 0), log);
}

static bool is_staged(const char *path) {
    for (size_t at = 0; at < layer_count; at++)
        if (strcmp(path, layers[at]) == 0 || is_below(path, layers[at]))
            return true;
    return false;
}

/* One write, so that runs which share the log do not mix their entries. */
static long log_touch(const char *path, const char *ending, const struct stat *status) {
    static uint64_t logged[LOGGED_SLOTS];
    static char entry[MAX_PATH + 128];
    int size = snprintf(entry, sizeof entry, "%c%s%s%c", 0, path, ending, 0);
    uint64_t hash = hash_bytes(HASH_START, entry, (size_t)size);
    uint64_t *slot = &logged[(hash ^ hash >> 32) % LOGGED_SLOTS];
    if (*slot == hash)
        return 0;
    size += snprintf(entry + size, sizeof entry - (size_t)size, "%u %lld %lld %ld %lld %ld;",
                     status->st_mode, (long long)status->st_size, (long long)status->st_mtim.tv_sec,
                     status->st_mtim.tv_nsec, (long long)status->st_ctim.tv_sec,
                     status->st_ctim.tv_nsec);
    long written = or_errno(write(touches, entry, (size_t)size));
    if (written != size)
        return written < 0 ? written : -ENOSPC;
    *slot = hash;
    return 0;
}

/* Comes before each change. One that cannot be logged is not made. */
long touch(const struct place *place) {
    return is_staged(place->path) ? log_touch(place->path, "", &place->status) : 0;
}

static long move_tree(int from, const char *name, int to, const char *new_name, char *path,
                      int depth);

static long move_entries(int source, int target, char *path, int depth) {
    DIR *listing = opendir(link_to(source).path);
    if (!listing)
        return -errno;
    long result = 0;
    size_t length = strlen(path);
    for (struct dirent *found; !result && (found = readdir(listing));) {
        if (is_dots(found->d_name))
            continue;
        result = format(path + length, MAX_PATH - length, "/%s", found->d_name)
                     ? move_tree(source, found->d_name, target, found->d_name, path, depth + 1)
                     : -ENAMETOOLONG;
    }
    path[length] = '\0';
    closedir(listing);
    return result;
}

/* Renames what can be, and makes the other folders anew. `path` is the entry's first name. */
static long move_tree(int from, const char *name, int to, const char *new_name, char *path,
                      int depth) {
    struct stat status;
    long result = or_errno(fstatat(from, name, &status, AT_SYMLINK_NOFOLLOW));
    if (result || (result = log_touch(path, "", &status)))
        return result;
    result = or_errno(renameat(from, name, to, new_name));
    if (!result || !S_ISDIR(status.st_mode) || depth > MAX_DEPTH)
        return result;
    if (mkdirat(to, new_name, S_IRWXU) < 0 && errno != EEXIST)
        return -errno;
    CLOSED int source = open_exact(from, name, O_PATH | O_DIRECTORY, 0);
    CLOSED int target = open_exact(to, new_name, O_PATH | O_DIRECTORY, 0);
    if (source < 0 || target < 0)
        return -errno;
    mode_t mode = status.st_mode & 07777;
    chmod(link_to(source).path, mode | S_IRWXU);
    chmod(link_to(target).path, mode | S_IRWXU);
    result = move_entries(source, target, path, depth);
    chmod(link_to(source).path, mode);
    chmod(link_to(target).path, mode);
    utimensat(target, "", (struct timespec[]){status.st_atim, status.st_mtim}, AT_EMPTY_PATH);
    return result ? result : or_errno(unlinkat(from, name, AT_REMOVEDIR));
}

/* Puts a folder wholly into the stage, under the name that it has: out, and back again. */
static long lift(const struct place *place) {
    static char path[MAX_PATH];
    char draft[32];
    unsigned long long chance = 0;
    if (!S_ISDIR(place->status.st_mode))
        return 0;
    if (getrandom(&chance, sizeof chance, 0) < 0)
        return -errno;
    format(draft, sizeof draft, ".%016llx", chance);
    format(path, sizeof path, "%s", place->path);
    long out = move_tree(place->folder, last_name(place), place->folder, draft, path, 0);
    long back = move_tree(place->folder, draft, place->folder, last_name(place), path, 0);
    return out ? out : back;
}

/* Both folders are open. In a user namespace, overlayfs renames no folder of its lower layer. */
long rename_entry(const struct place *old, const struct place *new, long flags) {
    struct entry_name from = entry_of(old), to = entry_of(new);
    long result = or_errno(sys_renameat2(old->folder, from.text, new->folder, to.text, flags));
    if (!is_staged(new->path) || strcmp(old->path, new->path) == 0)
        return result;
    /* Renaming "." fails in any case, and with EXDEV only between two mounts. */
    if (result == -EXDEV && renameat(old->folder, ".", new->folder, ".") < 0 && errno != EXDEV &&
        !(result = lift(old)) && !(result = flags & EXCHANGE ? lift(new) : 0))
        result = or_errno(sys_renameat2(old->folder, from.text, new->folder, to.text, flags));
    /* From here on, what is found below that name was brought there by the stage. */
    if (!result && S_ISDIR(old->status.st_mode))
        log_touch(new->path, "/", &old->status);
    if (!result && flags & EXCHANGE && S_ISDIR(new->status.st_mode))
        log_touch(old->path, "/", &new->status);
    return result;
}
