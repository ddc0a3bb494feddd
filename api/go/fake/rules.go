// What makes a request bad. As from the agent, a message names its field first.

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

func (n *node) checkStart(request *pb.StartRequest) error {
	spec := request.Spec
	if err := cmp.Or(checkName("name", request.Name), refuseIf(spec == nil, "spec", "is missing")); err != nil {
		return err
	}
	program := spec.GetProgram()
	faults := []error{
		refuseIf(spec.Source == nil, "spec.source", "is missing"),
		refuseIf(program == nil && spec.Target == nil, "spec.target", "is missing"),
		refuseIf(program != nil && (len(program.Argv) == 0 || program.Argv[0] == ""), "spec.program.argv", "names no program"),
		refuseIf(program.GetRuntime() != "" && spec.Target.GetPath() != "", "spec.target", "must be chosen_by_agent in a runtime"),
		refuseIf(len(request.Binds) > 0 && spec.Target == nil, "binds", "the unit has no mount"),
		refuseIf(len(spec.Labels) > 64, "spec.labels", "the most is 64"),
		refuseIf(!uidPattern.MatchString(spec.PodUid), "spec.pod_uid", "is not a pod's UID"),
		refuseIf(program == nil && spec.PodUid != "", "spec.pod_uid", "needs a program"),
		checkSharing("binds", spec, request.Binds),
		checkResources("spec.resources", spec.Resources),
		checkSecrets(request.Secrets, spec),
	}
	for key, value := range spec.Labels {
		faults = append(faults, refuseIf(max(len(key), len(value)) > 512, "spec.labels", "a key or value has over 512 bytes"))
	}
	if spec.Target != nil && !spec.Target.GetChosenByAgent() {
		faults = append(faults, n.checkTarget("spec.target.path", spec.Target.GetPath()))
	}
	for i, bind := range request.Binds {
		faults = append(faults, n.checkBind(fmt.Sprintf("binds[%d]", i), bind))
	}
	return cmp.Or(faults...)
}

func (n *node) checkTarget(field, target string) error {
	if err := checkAbsolute(field, target); err != nil {
		return err
	}
	isBelow := func(root string) bool {
		return strings.HasPrefix(path.Clean(target), strings.TrimSuffix(root, "/")+"/")
	}
	if !slices.ContainsFunc(n.MountRoots, isBelow) {
		return status.Errorf(codes.PermissionDenied, "%s: %q is not under a mount root %q", field, target, n.MountRoots)
	}
	return nil
}

func (n *node) checkBind(field string, bind *pb.Bind) error {
	subpath := bind.GetSubpath()
	return cmp.Or(
		refuseIf(bind == nil, field, "is missing"),
		refuseIf(path.IsAbs(subpath) || slices.Contains(strings.Split(subpath, "/"), ".."), field+".subpath", "leads outside the mount"),
		n.checkTarget(field+".target", bind.GetTarget()),
	)
}

// A pod's daemon dies with that pod, so no other may depend on it.
func checkSharing(field string, spec *pb.Spec, binds []*pb.Bind) error {
	var places []string
	if own := spec.Target.GetPath(); own != "" {
		places = append(places, own)
	}
	for _, bind := range binds {
		places = append(places, bind.GetTarget())
	}
	isForeign := func(place string) bool {
		return strings.Contains(place+"/", "/../") || !strings.Contains(path.Clean(place)+"/", "/pods/"+spec.PodUid+"/")
	}
	isShared := spec.PodUid != "" && len(places) > 1 && slices.ContainsFunc(places, isForeign)
	return refuseIf(isShared, field, "the unit is charged to the pod "+spec.PodUid+", so it cannot be shared")
}

func checkResources(field string, asked *pb.Resources) error {
	limits := withDefaults(asked)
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
	faults := []error{refuseIf(len(secrets) > 64, "secrets", "the most is 64")}
	for key, value := range secrets {
		faults = append(faults,
			refuseIf(!keyPattern.MatchString(key), "secrets", fmt.Sprintf("%q is no key", key)),
			refuseIf(len(value) > 64<<10, "secrets", fmt.Sprintf("%q has over 64 KiB", key)))
	}
	for _, key := range spec.GetProgram().GetSecretEnv() {
		_, given := secrets[key]
		faults = append(faults, refuseIf(!given, "secrets", fmt.Sprintf("secret_env needs %q", key)))
	}
	return cmp.Or(faults...)
}
