/* The calls that make or remove one name in a folder. */
#include "broker.h"

/* 0 if the broker is to make the entry, in a folder that is then open. */
static long check_new(const struct call *call, const char *kind, struct place *place,
                      struct verdict *verdict) {
    long error = locate(call, call->folder, call->path, AS_ENTRY, place);
    if (error)
        return error == -EBUSY ? -EEXIST : leave_to_kernel(error);
    judge(place, true, verdict);
    if (strcmp(kind, "symlink") == 0)
        judge_as_symlink(verdict);
    if (place->status.st_mode && strcmp(kind, "mkdir") != 0)
        return -EEXIST;
    /* It was made for the grant to hold on to. Outside it would not be there yet. */
    if (place->status.st_mode && verdict->region.marks & PREMADE) {
        verdict->region.exact->marks &= ~(unsigned)PREMADE;
        note(call, "premade", WRITE, place, verdict);
        answer(call->id, 0);
        return ANSWERED;
    }
    note(call, kind, WRITE, place, verdict);
    if (place->status.st_mode)
        return -EEXIST;
    if (place->error)
        return -place->error;
    if (verdict->refused & WRITE)
        return -EACCES;
    if (kernel_changes(place, verdict))
        return CONTINUE;
    if (!may_enter(verdict, WRITE))
        return leave_to_kernel(-EACCES);
    take_umask_of(call);
    return folder_of(place) < 0 ? -errno : touch(place);
}

long on_mkdir(const struct call *call) {
    PLACE(place);
    struct verdict verdict;
    long result = check_new(call, "mkdir", &place, &verdict);
    if (result)
        return result;
    result = or_errno(mkdirat(place.folder, entry_of(&place).text, (mode_t)call->mode));
    return claim(&place, &verdict, result);
}

long on_mknod(const struct call *call) {
    PLACE(place);
    struct verdict verdict;
    mode_t mode = call->mode & 0xffff;
    long result = check_new(call, "create", &place, &verdict);
    if (result || S_ISCHR(mode) || S_ISBLK(mode))
        return result ? result : -EPERM;
    return claim(&place, &verdict, or_errno(mknodat(place.folder, entry_of(&place).text, mode, 0)));
}

long on_symlink(const struct call *call) {
    PLACE(place);
    struct verdict verdict;
    char target[PATH_MAX];
    long result = read_string(call, call->name, target, sizeof target);
    if (result >= 0)
        result = check_new(call, "symlink", &place, &verdict);
    if (result)
        return result;
    return claim(&place, &verdict,
                 or_errno(symlinkat(target, place.folder, entry_of(&place).text)));
}

long on_remove(const struct call *call) {
    PLACE(place);
    long error = locate(call, call->folder, call->path, AS_ENTRY, &place);
    if (error)
        return leave_to_kernel(error);
    struct verdict verdict;
    judge(&place, false, &verdict);
    if (!place.status.st_mode)
        note_look(&place, &verdict);
    if (place.status.st_mode || !may(&verdict, DELETE))
        note(call, "delete", DELETE, &place, &verdict);
    if (kernel_changes(&place, &verdict))
        return CONTINUE;
    if (!place.status.st_mode)
        return why_absent(&place);
    if (verdict.refused & DELETE)
        return -EACCES;
    if (!may_enter(&verdict, DELETE))
        return leave_to_kernel(-EACCES);
    if (verdict.region.exact)
        doubt_places();
    if (folder_of(&place) < 0)
        return -errno;
    if ((error = touch(&place)))
        return error;
    return or_errno(unlinkat(place.folder, entry_of(&place).text, (int)call->flags));
}
