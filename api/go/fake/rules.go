// Request validation. Each message begins with the invalid field, as the agent's messages do.

package fake

import (
	"cmp"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "mountwarden.invalid/api/mountwardenv1"
)

var (
	namePattern = regexp.MustCompile(`^[A-Za-z0-9:_.@\\-]{1,255}$`)
	keyPattern  = regexp.MustCompile(`^[A-Za-z0-9_-][A-Za-z0-9_.-]{0,252}$`)
	uidPattern  = regexp.MustCompile(`^[A-Za-z0-9-]{0,64}$`)
)

func invalid(field, why string) error {
	return status.Errorf(codes.InvalidArgument, "%s: %s", field, why)
}

func refuseIf(bad bool, field, why string) error {
	if bad {
		return invalid(field, why)
	}
	return nil
}

func checkName(field, name string) error {
	return refuseIf(!namePattern.MatchString(name), field, `use 1 to 255 ASCII letters, digits and :_.@\-`)
}

func checkAbsolute(field, file string) error {
	return refuseIf(!path.IsAbs(file), field, fmt.Sprintf("%q is not absolute", file))
}

func checkMounts(spec *pb.Spec) error {
	return refuseIf(spec.Target == nil, "name", "the unit has no mount")
}

func hasFuseDaemon(spec *pb.Spec) bool {
	return spec.Target != nil && spec.GetProgram() != nil && !spec.GetProgram().MountHelper
}

func checkStart(roots []string, request *pb.StartRequest) error {
	spec := request.Spec
	if err := cmp.Or(checkName("name", request.Name), refuseIf(spec == nil, "spec", "is missing")); err != nil {
		return err
	}
	program := spec.GetProgram()
	errs := []error{
		refuseIf(spec.Source == nil, "spec.source", "is missing"),
		refuseIf(program == nil && spec.Target == nil, "spec.target", "is missing"),
		refuseIf(program != nil && (len(program.Argv) == 0 || program.Argv[0] == ""), "spec.program.argv", "names no program"),
		refuseIf(program.GetRuntime() != "" && spec.Target.GetPath() != "", "spec.target", "must be chosen_by_agent in a runtime"),
		refuseIf(len(request.Binds) > 0 && spec.Target == nil, "binds", "the unit has no mount"),
		refuseIf(len(spec.Labels) > 64, "spec.labels", "the limit is 64"),
		refuseIf(!uidPattern.MatchString(spec.PodUid), "spec.pod_uid", "is not a pod's UID"),
		refuseIf(program == nil && spec.PodUid != "", "spec.pod_uid", "needs a program"),
		refuseIf(program == nil && spec.Restart.GetMode() == pb.RestartMode_RESTART_MODE_ON_FAILURE, "spec.restart.mode", "needs a program"),
		refuseIf(spec.Restart.GetKeepOpenFiles() != nil && (!hasFuseDaemon(spec) || spec.Restart.Mode == pb.RestartMode_RESTART_MODE_NO),
			"spec.restart.keep_open_files", "needs a FUSE daemon that the agent runs and restarts"),
		checkSharing("binds", spec, request.Binds),
		checkResources("spec.resources", spec.Resources),
		checkSecrets(request.Secrets, spec),
	}
	for key, value := range spec.Labels {
		errs = append(errs, refuseIf(max(len(key), len(value)) > 512, "spec.labels", "a key or value has over 512 bytes"))
	}
	if spec.Target != nil && !spec.Target.GetChosenByAgent() {
		errs = append(errs, checkTarget(roots, "spec.target.path", spec.Target.GetPath()))
	}
	for i, bind := range request.Binds {
		errs = append(errs, checkBind(roots, fmt.Sprintf("binds[%d]", i), bind))
	}
	return cmp.Or(errs...)
}

func checkTarget(roots []string, field, target string) error {
	if err := checkAbsolute(field, target); err != nil {
		return err
	}
	isBelow := func(root string) bool {
		return strings.HasPrefix(path.Clean(target), strings.TrimSuffix(root, "/")+"/")
	}
	if !slices.ContainsFunc(roots, isBelow) {
		return status.Errorf(codes.PermissionDenied, "%s: %q is not under a mount root %q", field, target, roots)
	}
	return nil
}

func checkBind(roots []string, field string, bind *pb.Bind) error {
	subpath := bind.GetSubpath()
	return cmp.Or(
		refuseIf(bind == nil, field, "is missing"),
		refuseIf(path.IsAbs(subpath) || slices.Contains(strings.Split(subpath, "/"), ".."), field+".subpath", "leads outside the mount"),
		refuseIf(len(bind.GetPod()) > 253, field+".pod", "has over 253 bytes"),
		checkTarget(roots, field+".target", bind.GetTarget()),
	)
}

// checkSharing keeps other pods from depending on a daemon that is killed with its own pod.
func checkSharing(field string, spec *pb.Spec, binds []*pb.Bind) error {
	var targets []string
	if own := spec.Target.GetPath(); own != "" {
		targets = append(targets, own)
	}
	for _, bind := range binds {
		targets = append(targets, bind.GetTarget())
	}
	isForeign := func(target string) bool {
		return strings.Contains(target+"/", "/../") || !strings.Contains(path.Clean(target)+"/", "/pods/"+spec.PodUid+"/")
	}
	isShared := spec.PodUid != "" && len(targets) > 1 && slices.ContainsFunc(targets, isForeign)
	return refuseIf(isShared, field, "the unit is charged to the pod "+spec.PodUid+", so it cannot be shared")
}

func checkResources(field string, requested *pb.Resources) error {
	limits := withDefaults(requested)
	cpuLimit := valueOr(limits.CpuLimitMillis, 4096*1000)
	return cmp.Or(
		refuseIf(*limits.MemoryLimitBytes < 4<<20, field+".memory_limit_bytes", "is under 4Mi"),
		refuseIf(*limits.MemoryRequestBytes > *limits.MemoryLimitBytes, field+".memory_request_bytes", "is over the limit"),
		refuseIf(cpuLimit < 10, field+".cpu_limit_millis", "is under 10m"),
		refuseIf(*limits.CpuRequestMillis > cpuLimit, field+".cpu_request_millis", "is over the limit"),
		refuseIf(*limits.PidsLimit == 0, field+".pids_limit", "is 0"),
		refuseIf(*limits.OpenFilesLimit < 16, field+".open_files_limit", "is under 16"),
	)
}

func checkSecrets(secrets map[string][]byte, spec *pb.Spec) error {
	errs := []error{
		refuseIf(len(secrets) > 64, "secrets", "the limit is 64"),
		refuseIf(len(secrets) > 0 && spec.GetProgram() == nil, "secrets", "only a program can read them"),
	}
	for key, value := range secrets {
		errs = append(errs,
			refuseIf(!keyPattern.MatchString(key), "secrets", fmt.Sprintf("%q is not a valid key", key)),
			refuseIf(len(value) > 64<<10, "secrets", fmt.Sprintf("%q has over 64 KiB", key)))
	}
	for _, key := range spec.GetProgram().GetSecretEnv() {
		_, given := secrets[key]
		errs = append(errs, refuseIf(!given, "secrets", fmt.Sprintf("secret_env needs %q", key)))
	}
	return cmp.Or(errs...)
}
