/* The calls that open a file, and `truncate`. */
#include <dirent.h>
#include <sys/mman.h>

#include "broker.h"
#include "setup.h"

enum {
    NEW = O_CREAT | O_EXCL,
    PASSED_ON = O_WRONLY | O_RDWR | NEW | O_TRUNC | O_APPEND | O_NONBLOCK | O_SYNC | O_DIRECTORY |
                O_NOFOLLOW | O_DIRECT | O_NOATIME | O_TMPFILE,
    /* The kernel's own code for a call that a signal's handler restarts or fails. */
    ERESTARTSYS = 512,
    CHANGED = ANSWERED - 1,
};

static bool is_unnamed(int flags) {
    return (flags & O_TMPFILE) == O_TMPFILE;
}

static bool has_signal(pid_t thread) {
    long pending = proc_field(thread, "status", "SigPnd", 16);
    pending |= process_of(thread) == thread ? proc_field(thread, "status", "ShdPnd", 16) : 0;
    return pending & ~proc_field(thread, "status", "SigBlk", 16);
}

/* A writer asks again and again, so that it can give up when its caller does. */
static long open_pipe(struct job *job) {
    int flags = ((int)job->call.flags & PASSED_ON & ~(NEW | O_NOFOLLOW)) | O_CLOEXEC;
    for (useconds_t pause = 100; is_waiting(job->call.id); pause += pause < 10000 ? pause : 0) {
        CLOSED int end = open(link_to(job->file).path, flags | (flags & O_WRONLY ? O_NONBLOCK : 0));
        if (end >= 0 && fcntl(end, F_SETFL, flags) == 0)
            return hand_over(job->call.id, end, job->call.flags);
        if (errno != ENXIO)
            return -errno;
        if (has_signal(job->call.thread))
            return -ERESTARTSYS;
        usleep(pause);
    }
    return ANSWERED;
}

static long open_for_child(const struct call *call, int flags, struct place *place,
                           const struct verdict *verdict) {
    mode_t found = place->status.st_mode;
    if (S_ISFIFO(found) && !(flags & O_NONBLOCK)) {
        struct job job = {open_pipe, *call, .file = file_of(place), .link = -1};
        job.call.flags = flags;
        return job.file < 0 ? -errno : do_later(&job);
    }
    int wanted = (flags & PASSED_ON) | O_NOCTTY;
    bool creates = !found || is_unnamed(flags);
    if (creates)
        take_umask_of(call);
    /* Should a FIFO have taken its place since, opening it must not stall every other call. */
    int careful = found ? (wanted & ~O_CREAT) | O_NONBLOCK : wanted | O_EXCL;
    CLOSED int file =
        place->is_reopened && !creates
            ? open(link_to(place->file).path, (careful & ~O_NOFOLLOW) | O_CLOEXEC)
            : open_exact(AT_FDCWD, place->path, careful, creates ? call->mode & 07777 : 0);
    if (file < 0 && (flags & NEW) == O_CREAT && errno == (found ? ENOENT : EEXIST))
        return CHANGED;
    if (file < 0 || (found && !(flags & O_NONBLOCK) && fcntl(file, F_SETFL, wanted) < 0))
        return -errno;
    long result = creates ? claim(place, verdict, 0) : 0;
    return result < 0 ? result : hand_over(call->id, file, flags);
}

static long show_redacted(const struct call *call, int flags, const struct record *content) {
    CLOSED int file = memfd_create("redacted", MFD_CLOEXEC);
    if (file < 0 || pwrite(file, content->detail, content->detail_size, 0) < 0)
        return -errno;
    return hand_over(call->id, file, flags);
}

static bool has_terminal(pid_t thread, long index) {
    char path[NAME_MAX + 16];
    bool is_found = false;
    format(path, sizeof path, "/proc/%d/fdinfo", thread);
    DIR *listing = opendir(path);
    for (struct dirent *entry; listing && !is_found && (entry = readdir(listing));)
        is_found = format(path, sizeof path, "fdinfo/%s", entry->d_name) &&
                   proc_field(thread, path, "tty-index", 10) == index;
    if (listing)
        closedir(listing);
    return is_found;
}

static long number_after(const char *path, const char *start) {
    const char *digits = starts_with(path, start) ? path + strlen(start) : "";
    return *digits >= '0' && *digits <= '9' ? strtol(digits, NULL, 10) : -1;
}

/* Without namespaces: the run's own part of /proc, and terminals that the caller opened. */
static bool is_the_childs(const struct call *call, const struct place *place, unsigned needs) {
    if (!plan.private || place->is_reopened || !place->status.st_mode)
        return false;
    long terminal = number_after(place->path, "/dev/pts/");
    long process = number_after(place->path, "/proc/");
    if (terminal >= 0)
        return has_terminal(call->thread, terminal);
    return needs == READ &&
           (process < 0 ? strcmp(place->path, "/proc") == 0 : is_in_run((pid_t)process));
}

static bool is_stdio(const struct place *place) {
    for (size_t at = 0; at < plan.streams; at++)
        if (place->is_reopened && is_same_file(&place->status, &plan.stdio[at]))
            return true;
    return false;
}

/* Some programs open each folder above their own, and stop if they cannot. They get a folder that
 * is gone. `opendir`, which is known by its O_NONBLOCK, would take that for an empty one, and
 * esbuild, which leaves out O_DIRECTORY, for a missing one. */
static long stand_in(const struct call *call, int flags) {
    static int gone = -1;
    const char *scratch = plan_text("stand-in");
    CLOSED int folder = gone < 0 && scratch ? open_exact(AT_FDCWD, scratch, O_PATH, 0) : -1;
    if (folder >= 0 && mkdirat(folder, ".above", 0500) == 0) {
        gone = open_exact(folder, ".above", O_RDONLY | O_DIRECTORY, 0);
        unlinkat(folder, ".above", AT_REMOVEDIR);
    }
    bool would_list = (flags & (O_DIRECTORY | O_NONBLOCK)) != O_DIRECTORY;
    return gone < 0 || would_list ? -EACCES : hand_over(call->id, gone, flags);
}

static long refuse(const struct place *place, const struct verdict *verdict, unsigned needs) {
    if (is_own_place(verdict))
        return CONTINUE;
    bool is_in_view = verdict->region.rights & VISIBLE || verdict->region.marks & (SHOWN | PASSED);
    /* Programs pass over a missing file, and stop at a forbidden one. */
    if (plan.private && needs == READ && !is_in_view)
        return -ENOENT;
    if (needs & READ && !may(verdict, READ) && place->status.st_mode) {
        if (verdict->match.flags & verdict->region.rights & READ && !place->is_reopened)
            emit((struct record){"met", .text = place->path});
        if (!place->is_reopened)
            fence_again(place, verdict);
        return -EACCES;
    }
    return verdict->refused & needs ? -EACCES : leave_to_kernel(-EACCES);
}

static void note_open(const struct call *call, int flags, unsigned needs, const struct place *place,
                      const struct verdict *verdict) {
    if (needs & WRITE && is_unnamed(flags))
        note(call, "unnamed", WRITE, place, verdict);
    else if (needs & WRITE && !S_ISDIR(place->status.st_mode))
        note(call, (flags & NEW) == NEW ? "create" : "write", WRITE, place, verdict);
    if (needs & READ && place->status.st_mode && !is_unnamed(flags))
        note(call, "read", READ, place, verdict);
    else if (needs & READ && !place->status.st_mode)
        note(call, "read new", READ, place, verdict);
}

/* An open that gives no access, or that finds nothing to open. */
static long pass_over(const struct call *call, int flags, const struct place *place,
                      const struct verdict *verdict) {
    bool is_absent = !(flags & O_PATH || place->status.st_mode);
    if (!is_absent)
        note_look(place, verdict);
    /* What is out of the child's view may be there on the host. */
    if (is_absent && flags & (3 | O_TRUNC) && !may(verdict, WRITE))
        note(call, "alter", WRITE, place, verdict);
    if (is_absent && (flags & 3) != O_WRONLY)
        note(call, "read", READ, place, verdict);
    if (flags & O_PATH && place->is_redirected)
        return call_again_at(call, place);
    if (flags & O_PATH || (is_own_place(verdict) && !place->is_redirected))
        return CONTINUE;
    return place->status.st_mode ? -EEXIST : why_absent(place);
}

static long open_once(const struct call *call, int flags) {
    PLACE(place);
    bool is_new = (flags & NEW) == NEW;
    unsigned how = (flags & O_NOFOLLOW || is_new ? 0 : FOLLOW) | (flags & O_PATH ? AS_HANDLE : 0);
    long error = locate(call, call->folder, call->path, how, &place);
    if (error)
        return is_final(error) ? error : CONTINUE;
    mode_t found = place.status.st_mode;
    struct verdict verdict;
    judge(&place, !found && flags & O_CREAT, &verdict);
    /* Such a descriptor cannot be handed over, and an ordinary one serves as well. */
    if (flags & O_PATH && S_ISDIR(found) && may(&verdict, READ) &&
        (verdict.region.marks & FOREIGN || place.is_redirected))
        flags &= O_CLOEXEC | O_DIRECTORY | O_NOFOLLOW;
    if (flags & O_PATH || (is_new && found) || !(found || flags & O_CREAT))
        return pass_over(call, flags, &place, &verdict);
    if (flags & O_CREAT && (place.has_slash || S_ISDIR(found)))
        return -EISDIR;
    if (found && !S_ISDIR(found) && (flags & O_DIRECTORY || place.has_slash))
        return -ENOTDIR;
    if (S_ISLNK(found))
        return -ELOOP;

    unsigned needs = (flags & 3) == O_WRONLY ? 0 : READ;
    needs |= flags & (3 | O_TRUNC) || !found ? WRITE : 0;
    if (is_the_childs(call, &place, needs))
        return open_for_child(call, flags, &place, &verdict);
    /* As with a read-only mount, this is no denial: runtimes try it by habit. */
    if (starts_with(place.path, "/proc/") && is_the_childs(call, &place, READ))
        return -EROFS;
    if (place.is_reopened && strcmp(place.path, "/proc") == 0)
        return CONTINUE;
    note_open(call, flags, needs, &place, &verdict);
    if (needs == READ && !may(&verdict, READ) && verdict.region.marks & ABOVE)
        return stand_in(call, flags);
    if (!may(&verdict, needs) || (!found && !may_enter(&verdict, WRITE)))
        return is_stdio(&place) ? CONTINUE : refuse(&place, &verdict, needs);
    if (place.error)
        return -place.error;
    if (verdict.region.exact && verdict.region.exact->redacted) {
        fence_again(&place, &verdict);
        return plan.private ? show_redacted(call, flags, verdict.region.exact->redacted) : CONTINUE;
    }
    if ((!(needs & READ) || kernel_reads(&place, &verdict)) &&
        (!(needs & WRITE) || kernel_changes(&place, &verdict)))
        return CONTINUE;
    if (S_ISCHR(found) || S_ISBLK(found))
        return is_stdio(&place) ? CONTINUE : -EACCES;
    if (needs & WRITE && (error = touch(&place)))
        return error;
    return open_for_child(call, flags, &place, &verdict);
}

/* If another process makes or removes the file meanwhile, it is looked at afresh. */
long on_open(const struct call *call) {
    long result = CHANGED;
    for (int tries = 0; result == CHANGED && tries < 100; tries++)
        result = open_once(call, (int)call->flags);
    return result == CHANGED ? -EAGAIN : result;
}

long on_truncate(const struct call *call) {
    PLACE(place);
    bool kernel_judges = plan.abi >= FENCES_TRUNCATE;
    long error = locate(call, AT_FDCWD, call->path, FOLLOW, &place);
    if (error)
        return kernel_judges ? leave_to_kernel(error) : error;
    struct verdict verdict;
    judge(&place, false, &verdict);
    note(call, "alter", WRITE, &place, &verdict);
    if (!place.status.st_mode)
        return why_absent(&place);
    if (kernel_judges && (!may(&verdict, WRITE) || kernel_changes(&place, &verdict)))
        return CONTINUE;
    if (!may(&verdict, WRITE))
        return -EACCES;
    if (place.has_slash && !S_ISDIR(place.status.st_mode))
        return -ENOTDIR;
    if (plan.file_size && call->size > plan.file_size)
        return -EFBIG;
    if ((error = touch(&place)))
        return error;
    return or_errno(file_of(&place) < 0 ? -1 : truncate(link_to(place.file).path, call->size));
}
