/* The calls that name a process. Without a PID namespace they are kept to the run's own. All that
 * is checked lies in registers, which cannot change while the caller waits. */
#include "broker.h"
#include "kernel.h"
#include "setup.h"

/* The pidfd keeps the id from passing to another process after the check. */
static long signal_process(pid_t target, long number) {
    pid_t process = process_of(target);
    CLOSED int handle = process < 0 ? -1 : sys_pidfd_open(process);
    if (handle < 0)
        return -ESRCH;
    if (!is_in_run(process))
        return -EPERM;
    return or_errno(syscall(NR_PIDFD_SEND_SIGNAL, handle, number, NULL, 0));
}

/* A caller's own id cannot pass to another process while it waits. */
static bool is_own_id(const struct call *call, long id) {
    return id == call->thread || id == process_of(call->thread);
}

long on_kill(const struct call *call) {
    static pid_t everyone[MAX_PROCESSES];
    if (call->process > 0)
        return is_own_id(call, call->process) ? CONTINUE
                                              : signal_process((pid_t)call->process, call->signal);
    long group = call->process ? -call->process : getpgid(call->thread), result = -ESRCH;
    pid_t caller = process_of(call->thread);
    for (size_t at = 0, count = list_run(everyone, COUNT(everyone)); at < count; at++)
        if (call->process == -1 ? everyone[at] != caller : getpgid(everyone[at]) == group)
            result = signal_process(everyone[at], call->signal) && result ? result : 0;
    return result;
}

/* A signal to one thread. `process` is 0 for tkill, which names none. */
long on_tkill(const struct call *call) {
    if (call->task <= 0 || call->process < 0)
        return -EINVAL;
    if (is_own_id(call, call->process ? call->process : call->task))
        return CONTINUE;
    pid_t process = process_of((pid_t)call->task);
    if (process < 0 || (call->process && call->process != process))
        return -ESRCH;
    return is_in_run(process) ? or_errno(syscall(SYS_tgkill, process, call->task, call->signal))
                              : -EPERM;
}

long on_pidfd_kill(const struct call *call) {
    char name[32];
    format(name, sizeof name, "fdinfo/%ld", call->descriptor);
    long target = proc_field(call->thread, name, "Pid", 10);
    if (target <= 0)
        return proc_field(call->thread, name, "flags", 8) < 0 ? -EBADF : -ESRCH;
    return signal_process((pid_t)target, call->signal);
}

long on_schedule(const struct call *call) {
    return !call->process || is_in_run((pid_t)call->process) ? CONTINUE : -EPERM;
}

long on_priority(const struct call *call) {
    const long one_process = 0;
    return call->who == one_process ? on_schedule(call) : -EPERM;
}

long on_ioprio(const struct call *call) {
    const long one_process = 1;
    return call->who == one_process ? on_schedule(call) : -EPERM;
}

/* In a PID namespace the caller's job is group 0, and a shell gives the terminal back to that. */
long on_foreground(const struct call *call) {
    pid_t group = -1;
    if (read_memory(call, call->buffer, &group, sizeof group) < 0 || group)
        return CONTINUE;
    ask_keeper((struct record){.kind = "foreground"});
    return 0;
}

/* dash, the usual /bin/sh, catches SIGCHLD without SA_RESTART, and takes the EINTR of a call that
 * waited for the broker for a missing file. It waits in sigsuspend, which the flag leaves alone.
 * Other programs may count on being interrupted, so they keep what they ask for. */
long on_sigaction(const struct call *call) {
    char link[32], program[PATH_MAX] = "";
    uint64_t handler_and_flags[2];
    format(link, sizeof link, "/proc/%d/exe", call->thread);
    const char *name = readlink(link, program, sizeof program - 1) > 0 ? strrchr(program, '/') : 0;
    if (name && strcmp(name, "/dash") == 0 &&
        read_memory(call, call->buffer, handler_and_flags, sizeof handler_and_flags) > 0) {
        handler_and_flags[1] |= SA_RESTART;
        write_memory(call, call->buffer, handler_and_flags, sizeof handler_and_flags);
    }
    return CONTINUE;
}
