/* The broker answers the child's notified calls. One that it lets continue is still judged by the
 * kernel. One that only it can judge is never let through: it carries out what it checked. */
#pragma once

#include "plan.h"

/* A handler returns the call's result, an errno below zero, or one of these. */
#define CONTINUE (-5000L)
#define ANSWERED (-5001L)

/* policies/syscalls.toml says which argument goes into which field. */
struct call {
    uint64_t id;
    pid_t thread;
    long folder, path, new_folder, new_path, flags, mode, buffer, size, name;
    long user, group, descriptor, family, type, protocol, process, task, signal, who, key,
        name_size;
    bool has_path;
};
typedef long handler(const struct call *call);

/* calls.c */
void start_broker(int listener);
bool is_final(long error);
long leave_to_kernel(long error);

/* notify.c */
extern int notifications;
void answer(uint64_t id, long result);
long hand_over(uint64_t id, int descriptor, long flags);
long put_descriptor(uint64_t id, int descriptor, long flags, int number);
bool is_waiting(uint64_t id);
long read_memory(const struct call *call, long address, void *into, size_t size);
long read_string(const struct call *call, long address, char *into, size_t size);
long write_memory(const struct call *call, long address, void *from, size_t size);
void take_umask_of(const struct call *call);
handler on_umask;

/* Work that may wait gets a thread of its own, which closes both descriptors when it is done. */
struct job {
    long (*work)(struct job *job);
    struct call call;
    int file, link;
    uint32_t address_size;
    _Alignas(8) char address[128];
    /* Freed with it. */
    void *held;
};
long do_later(const struct job *job);

/* walk.c */
enum { NO_REPLACE = 1, EXCHANGE = 2 };
enum { FOLLOW = 1, EMPTY_PATH = 2, AS_ENTRY = 4, AS_HANDLE = 8 };

struct place {
    /* Absolute, with no symlink. If `error` is set, what could not be walked is kept as spelled. */
    char path[MAX_PATH];
    size_t length;
    /* The mode is 0 if nothing is there. `error` says why not even its folder is. */
    struct stat status;
    int error;
    /* Once opened: its folder; and the file itself, if it has no name and so was found by one. */
    int folder, file;
    bool has_slash, is_direct, is_reopened, is_redirected;
    /* The symlinks on the way, each ending in a NUL. */
    char links[PATH_MAX];
    size_t links_size;
};
#define PLACE(name)                                                                                \
    struct place name __attribute__((cleanup(leave_place)));                                       \
    name.folder = name.file = -1

void leave_place(struct place *place);
long spell(const struct call *call, long folder, const char *written, struct place *place);
long resolve(const struct call *call, unsigned how, struct place *place);
long locate(const struct call *call, long folder, long address, unsigned how, struct place *place);
long locate_descriptor(const struct call *call, long descriptor, struct place *place);
long why_absent(const struct place *place);
int folder_of(struct place *place);
int file_of(struct place *place);
const char *last_name(const struct place *place);

struct entry_name {
    char text[NAME_MAX + 3];
};
struct entry_name entry_of(const struct place *place);

/* redirects.c */
bool redirect(struct place *place, bool is_whole);
void note_handle(const struct place *place);
bool has_entered_redirect(void);
bool may_be_redirected(const struct call *call);
handler on_find, on_chdir;

/* detour.c */
long call_again_at(const struct call *call, const struct place *place);
long start_at(const struct call *call, const struct place *place);
pid_t reap(int *status);

/* access.c */
struct verdict {
    /* Of the regions. `refused` is what the rules by name take away from them. */
    struct standing region;
    unsigned refused;
    struct match match;
    /* Whether what is put at this name becomes the run's own. */
    bool claims;
};

void judge(const struct place *place, bool is_making, struct verdict *verdict);
void judge_as_symlink(struct verdict *verdict);
bool may(const struct verdict *verdict, unsigned rights);
bool may_enter(const struct verdict *verdict, unsigned right);
bool is_own_place(const struct verdict *verdict);
bool has_rule_to_read(const struct verdict *verdict);
bool kernel_reads(const struct place *place, const struct verdict *verdict);
bool kernel_changes(const struct place *place, const struct verdict *verdict);
bool is_claimed(const struct stat *status);
long claim(struct place *place, const struct verdict *verdict, long result);

/* events.c */
void open_events(int channel);
handler on_lookup, on_namespace, on_thread;
void note(const struct call *call, const char *kind, unsigned right, const struct place *place,
          const struct verdict *verdict);
void note_miss(const struct place *place, const struct verdict *verdict);
void note_look(const struct place *place, const struct verdict *verdict);
void note_start(const char *spelled, const struct place *place, const struct verdict *verdict);
void emit(struct record event);
void emit_now(struct record event, int descriptor, bool awaits_reply);
void emit_with_pair(struct record event, const int pair[2]);
void flush_events_if_free(void);
void close_events(void);

/* fences.c */
void fence_again(const struct place *place, const struct verdict *verdict);
void renew_fences(bool all);

/* staging.c */
long touch(const struct place *place);
long rename_entry(const struct place *old, const struct place *new, long flags);

/* The handlers, by file. */
handler on_open, on_truncate;
handler on_exec;
void make_blanks(const char *folder, int ruleset);
handler on_mkdir, on_mknod, on_symlink, on_remove;
handler on_rename, on_link;
int link_as_draft(int file, int folder, struct entry_name *draft);
handler on_chmod, on_chown, on_utime, on_utimes, on_utimens, on_setxattr, on_removexattr;
handler on_access, on_stat, on_statx, on_readlink;
handler on_socket, on_connect, on_bind, on_listen;
handler on_sendto, on_writev, on_sendmsg, on_sendmmsg, on_recvfrom, on_recvmsg, on_socketpair;
handler on_shmget, on_shmat, on_shmctl, on_host_ipc;
handler on_kill, on_tkill, on_pidfd_kill, on_schedule, on_priority, on_ioprio;
handler on_foreground, on_sigaction;
