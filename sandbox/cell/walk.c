/* Works out which file a child's call names, through its descriptors, working directory and
 * symlinks. The result is a name. What acts on it opens that name again and follows no symlink, so
 * it reaches what was checked or nothing. */
#include <dirent.h>

#include "broker.h"
#include "setup.h"

#define DELETED " (deleted)"
enum { MAX_LINKS = 40 };

void leave_place(struct place *place) {
    close_kept(&place->folder);
    close_kept(&place->file);
    place->folder = place->file = -1;
}

static void clear(struct place *place) {
    leave_place(place);
    place->status = (struct stat){0};
    place->length = place->links_size = 0;
    place->path[0] = '\0';
    place->error = 0;
    place->has_slash = place->is_direct = place->is_reopened = place->is_redirected = false;
}

static bool append(struct place *place, const char *part, size_t length) {
    size_t at = place->length == 1 ? 0 : place->length;
    if (at + 1 + length >= sizeof place->path)
        return false;
    place->path[at] = '/';
    *(char *)mempcpy(place->path + at + 1, part, length) = '\0';
    place->length = at + 1 + length;
    return true;
}

static size_t folder_length(const struct place *place) {
    const char *slash = memrchr(place->path, '/', place->length);
    return slash && slash > place->path ? (size_t)(slash - place->path) : 1;
}

static void cut_to(struct place *place, size_t length) {
    place->path[place->length = length] = '\0';
}

const char *last_name(const struct place *place) {
    return strrchr(place->path, '/') + 1;
}

/* With its slash, if it had one: the kernel knows what that means for each call. A name that is too
 * long stays so. */
struct entry_name entry_of(const struct place *place) {
    struct entry_name name;
    format(name.text, sizeof name.text, "%s%s", last_name(place), place->has_slash ? "/" : "");
    return name;
}

long why_absent(const struct place *place) {
    return place->error ? -place->error : -ENOENT;
}

int folder_of(struct place *place) {
    if (place->folder < 0) {
        size_t length = folder_length(place);
        char kept = place->path[length];
        place->path[length] = '\0';
        place->folder = open_exact(AT_FDCWD, place->path, O_PATH | O_DIRECTORY, 0);
        place->path[length] = kept;
    }
    return place->folder;
}

/* An O_PATH descriptor of what is there, a symlink too. */
int file_of(struct place *place) {
    if (place->file < 0)
        place->file = open_exact(AT_FDCWD, place->path, O_PATH | O_NOFOLLOW, 0);
    return place->file;
}

static long read_name(int folder, const char *link, struct place *place) {
    long length = or_errno(readlinkat(folder, link, place->path, PATH_MAX));
    if (length >= 0)
        cut_to(place, (size_t)length);
    return length;
}

/* The kernel names no folder whose path is too long, so this asks the folders above it. */
static long name_deep_folder(int folder, struct place *place, int depth) {
    long result = read_name(AT_FDCWD, link_to(folder).path, place);
    struct stat wanted, status;
    if (result != -ENAMETOOLONG || depth > 256 || fstat(folder, &wanted) < 0)
        return result;
    CLOSED int above = openat(folder, "..", O_PATH | O_CLOEXEC);
    if (above < 0 || name_deep_folder(above, place, depth + 1) < 0)
        return result;
    DIR *listing = opendir(link_to(above).path);
    for (struct dirent *entry; listing && result < 0 && (entry = readdir(listing));)
        if (!is_dots(entry->d_name) &&
            fstatat(above, entry->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0 &&
            is_same_file(&wanted, &status) && append(place, entry->d_name, strlen(entry->d_name)))
            result = 0;
    if (listing)
        closedir(listing);
    return result;
}

/* The last caller's /proc/ID/fd stays open, which halves the cost of a look-up there. It is stale
 * if that id has passed to another thread, so after a failure it is opened `afresh`. */
static int descriptors_of(const struct call *call, bool afresh) {
    static pid_t thread;
    static int listing = -1;
    if (afresh || thread != call->thread) {
        char path[32];
        close_kept(&listing);
        format(path, sizeof path, "/proc/%d/fd", thread = call->thread);
        listing = open(path, O_PATH | O_CLOEXEC);
    }
    return listing;
}

static struct proc_link entry_for(long descriptor) {
    struct proc_link link = {"../cwd"};
    if (descriptor != AT_FDCWD)
        format(link.path, sizeof link.path, "%ld", descriptor);
    return link;
}

static int open_descriptor(const struct call *call, long descriptor) {
    int file = -1;
    for (int tries = 0, listing; file < 0 && tries < 2; tries++)
        if ((listing = descriptors_of(call, tries)) >= 0)
            file = openat(listing, entry_for(descriptor).path, O_PATH | O_CLOEXEC);
    return file;
}

static long name_folder(const struct call *call, long folder, struct place *place) {
    long result = -1;
    for (int tries = 0; result < 0 && tries < 2; tries++) {
        int listing = descriptors_of(call, tries);
        result = listing < 0 ? -errno : read_name(listing, entry_for(folder).path, place);
    }
    if (result == -ENAMETOOLONG) {
        CLOSED int deep = open_descriptor(call, folder);
        result = name_deep_folder(deep, place, 0);
    }
    if (result < 0)
        return result == -ENOENT ? -EBADF : result;
    return place->path[0] == '/' ? 0 : -ENOTDIR;
}

/* Makes `written` absolute, and leaves out what says nothing. `..` stays for `resolve`. */
long spell(const struct call *call, long folder, const char *written, struct place *place) {
    clear(place);
    long error = !*written ? -ENOENT : *written == '/' ? 0 : name_folder(call, folder, place);
    if (error)
        return error;
    if (*written == '/')
        append(place, "", 0);
    int parts = 0;
    while (*(written += strspn(written, "/"))) {
        size_t length = strcspn(written, "/");
        bool is_last = !written[length + strspn(written + length, "/")];
        if ((is_last || length > 1 || *written != '.') && !append(place, written, length))
            return -ENAMETOOLONG;
        redirect(place, false);
        place->has_slash = written[length] == '/';
        written += length;
        parts++;
    }
    place->is_direct = parts <= 1 && !place->is_redirected;
    return 0;
}

static void note_link(struct place *place) {
    if (place->links_size + place->length < sizeof place->links) {
        memcpy(place->links + place->links_size, place->path, place->length + 1);
        place->links_size += place->length + 1;
    }
}

/* Names the place after the descriptor that it holds. What has no path gets "/proc". */
static long name_after_file(struct place *place) {
    if (place->file < 0 || fstat(place->file, &place->status) < 0)
        return errno == ENOENT ? -EBADF : -errno;
    long result = name_deep_folder(place->file, place, 0);
    if (result < 0)
        return result;
    size_t mark = strlen(DELETED);
    if (place->path[0] != '/' || (starts_with(place->path, "/memfd:") && !place->status.st_nlink)) {
        cut_to(place, 0);
        append(place, "proc", strlen("proc"));
        place->status.st_nlink = 0;
    } else if (place->length > mark + 1 &&
               strcmp(place->path + place->length - mark, DELETED) == 0) {
        struct stat named;
        if (status_of(place->path, &named) < 0 || !is_same_file(&named, &place->status))
            cut_to(place, place->length - mark);
    }
    return 0;
}

long locate_descriptor(const struct call *call, long descriptor, struct place *place) {
    clear(place);
    place->file = open_descriptor(call, descriptor);
    return name_after_file(place);
}

/* What a symlink says to the caller, to whom /proc/self is another process than to us. */
static long read_link(const struct call *call, struct place *place, char *target, size_t size) {
    if (strcmp(place->path, "/proc/self") == 0)
        return snprintf(target, size, "%d", process_of(call->thread));
    if (strcmp(place->path, "/proc/thread-self") == 0)
        return snprintf(target, size, "%d/task/%d", process_of(call->thread), call->thread);
    note_link(place);
    CLOSED int link = open_exact(AT_FDCWD, place->path, O_PATH | O_NOFOLLOW, 0);
    return or_errno(link < 0 ? -1 : readlinkat(link, "", target, size));
}

/* A link to a file that a process has open leads there, whatever it says. */
static bool is_open_file(const struct place *place) {
    return starts_with(place->path, "/proc/") && strstr(place->path, "/fd/");
}

static long reopen(struct place *place) {
    if (!is_in_run((pid_t)strtol(place->path + strlen("/proc/"), NULL, 10)))
        return -EPERM;
    place->is_reopened = true;
    place->file = open(place->path, O_PATH | O_CLOEXEC);
    return name_after_file(place);
}

/* A part at a time. What is left lies at the end of `rest`, so a link's target fits before it. */
static long walk(const struct call *call, bool follows, struct place *place) {
    char rest[2 * MAX_PATH], target[PATH_MAX];
    char *at = memcpy(rest + sizeof rest - place->length - 1, place->path, place->length + 1);
    cut_to(place, 1);
    place->status.st_mode = S_IFDIR;
    for (int links = 0; *(at += strspn(at, "/"));) {
        if (!S_ISDIR(place->status.st_mode)) {
            place->error = place->status.st_mode ? ENOTDIR : ENOENT;
            place->status.st_mode = 0;
            return append(place, at, strlen(at)) ? 0 : -ENAMETOOLONG;
        }
        size_t length = strcspn(at, "/");
        if (length == 2 && starts_with(at, ".."))
            cut_to(place, folder_length(place));
        else if ((length > 1 || *at != '.') && !append(place, at, length))
            return -ENAMETOOLONG;
        at += length;
        redirect(place, false);
        if (status_of(place->path, &place->status) < 0) {
            place->status.st_mode = 0;
            place->error = errno == ENOENT ? 0 : errno;
        }
        if (place->error)
            return !*at || append(place, at + 1, strlen(at + 1)) ? 0 : -ENAMETOOLONG;
        if (!S_ISLNK(place->status.st_mode) || !(*at || follows))
            continue;
        if (!*at && is_open_file(place))
            return reopen(place);
        long size = ++links > MAX_LINKS ? -ELOOP : read_link(call, place, target, sizeof target);
        if (size <= 0 || size > at - rest || size >= (long)sizeof target)
            return size < 0 ? size : -ENAMETOOLONG;
        at = memcpy(at - size, target, (size_t)size);
        cut_to(place, *at == '/' ? 1 : folder_length(place));
        place->status.st_mode = S_IFDIR;
    }
    return status_of(place->path, &place->status) < 0 && place->status.st_mode ? -errno : 0;
}

/* Takes the symlinks out of a place that was spelled, and looks at what is there. With AS_ENTRY it
 * is a name in a folder, which is never followed. */
static long look_up(const struct call *call, unsigned how, struct place *place) {
    bool follows = !(how & AS_ENTRY) && (how & FOLLOW || place->has_slash);
    bool ends_in_dots = place->length == 1 || is_dots(last_name(place));
    if (ends_in_dots && how & AS_ENTRY)
        return -EBUSY;
    if (!ends_in_dots && !strstr(place->path, "/../") &&
        (place->is_direct || folder_of(place) >= 0)) {
        int result = place->is_direct ? status_of(place->path, &place->status)
                                      : fstatat(place->folder, last_name(place), &place->status,
                                                AT_SYMLINK_NOFOLLOW);
        if (result < 0 ? errno == ENOENT : !(follows && S_ISLNK(place->status.st_mode)))
            return 0;
    }
    leave_place(place);
    return walk(call, follows, place);
}

long resolve(const struct call *call, unsigned how, struct place *place) {
    long error = look_up(call, how, place);
    if (!error && how & AS_HANDLE)
        note_handle(place);
    if (error || how & AS_HANDLE || place->is_reopened || !redirect(place, true))
        return error;
    leave_place(place);
    place->status.st_mode = 0;
    place->error = 0;
    return look_up(call, how, place);
}

long locate(const struct call *call, long folder, long address, unsigned how, struct place *place) {
    char written[PATH_MAX];
    long result = read_string(call, address, written, sizeof written);
    if (result == 0 && how & EMPTY_PATH)
        return locate_descriptor(call, folder, place);
    if (result >= 0)
        result = spell(call, folder, written, place);
    return result < 0 ? result : resolve(call, how, place);
}
