// Cases for single units.

package conformance

import (
	"bytes"
	"fmt"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "mountwarden.invalid/api/mountwardenv1"
)

type change = func(*pb.StartRequest)

func memory(bytes uint64) change {
	return func(q *pb.StartRequest) { q.Spec.Resources = &pb.Resources{MemoryLimitBytes: &bytes} }
}

func on(target string) change {
	return func(q *pb.StartRequest) {
		q.Spec.Target = &pb.Target{Location: &pb.Target_Path{Path: target}, Create: true}
	}
}

func labelled(labels map[string]string) change {
	return func(q *pb.StartRequest) { q.Spec.Labels = labels }
}

func tmpfs(q *pb.StartRequest) {
	q.Spec.Source = &pb.Spec_KernelMount{KernelMount: &pb.KernelMount{Type: "tmpfs", Source: "tmpfs", Options: "size=1m"}}
}

func restartMode(mode pb.RestartMode) change {
	return func(q *pb.StartRequest) { q.Spec.Restart = &pb.RestartPolicy{Mode: mode} }
}

func startAndStop(r rig) {
	target := r.at("own").Target
	env := func(q *pb.StartRequest) { q.Spec.GetProgram().Env = map[string]string{"KEY": "hidden"} }
	r.ok(r.start("a", on(target), env))
	r.ok(r.start("a", on(target), env))
	unit := r.get("a")
	r.equal("STATE_READY HEALTH_OK 1 root "+target, unit.State, unit.Health, unit.Run, unit.Owner, unit.Target)
	r.equal("map[KEY:]", unit.Spec.GetProgram().Env)
	stats, err := r.Client.Stats(r.Context(), &pb.StatsRequest{Name: "a"})
	r.ok(err)
	r.equal("false", stats.CacheBytes != nil)

	r.wantCode(codes.AlreadyExists, "another spec", r.start("a", on(target)))
	r.wantCode(codes.InvalidArgument, "a target in use", r.start("b", on(target)))
	r.equal("STOP_OUTCOME_CLEAN STOP_OUTCOME_CLEAN []", r.stop("a"), r.stop("a"), r.list(nil))
}

func badStarts(r rig) {
	for field, change := range map[string]change{
		"name":                              func(q *pb.StartRequest) { q.Name = "a b" },
		"spec":                              func(q *pb.StartRequest) { q.Spec = nil },
		"spec.source":                       func(q *pb.StartRequest) { q.Spec.Source = nil },
		"spec.program.argv":                 func(q *pb.StartRequest) { q.Spec.GetProgram().Argv = nil },
		"spec.target.path":                  on("relative"),
		"spec.resources.memory_limit_bytes": memory(1),
		"spec.labels":                       labelled(map[string]string{"key": strings.Repeat("x", 513)}),
		"secrets":                           func(q *pb.StartRequest) { q.Secrets = map[string][]byte{".hidden": nil} },
	} {
		err := r.start("a", change)
		r.wantCode(codes.InvalidArgument, field, err)
		if !strings.HasPrefix(status.Convert(err).Message(), field) {
			r.Errorf("%v does not begin with %s", err, field)
		}
	}
	r.wantCode(codes.PermissionDenied, "outside the roots", r.start("a", on("/var/outside")))
	r.wantCode(codes.ResourceExhausted, "over the budget", r.start("a", memory(2*Budget)))
	r.wantCode(codes.OutOfRange, "a huge request", r.start(strings.Repeat("x", 1<<20)))
	r.wantCode(codes.FailedPrecondition, "no runtime", r.start("a", func(q *pb.StartRequest) { q.Spec.GetProgram().Runtime = "none" }))
	r.equal("[]", r.list(nil))
}

func unknownUnits(r rig) {
	for name, code := range map[string]codes.Code{"none": codes.NotFound, "a b": codes.InvalidArgument} {
		r.wantCode(code, "Get", errorOf(r.Client.Get(r.Context(), &pb.GetRequest{Name: name})))
		r.wantCode(code, "Bind", r.bind(name, r.at("1")))
		r.wantCode(code, "Stats", r.stats(name))
		r.wantCode(code, "SetSecrets", r.setSecrets(name, nil))
		r.wantCode(code, "SetLimits", r.setMemory(name, 64<<20))
	}
	r.wantCode(codes.InvalidArgument, "Stop", errorOf(r.Client.Stop(r.Context(), &pb.StopRequest{Name: "a b"})))
}

func plainProcess(r rig) {
	r.ok(r.start("a", func(q *pb.StartRequest) {
		q.Spec.Target, q.Spec.GetProgram().Argv = nil, []string{"sleep", "infinity"}
	}))
	r.wantCode(codes.InvalidArgument, "Bind", r.bind("a", r.at("1")))
	r.wantCode(codes.InvalidArgument, "Stats", r.stats("a"))
	list, err := r.Client.List(r.Context(), &pb.ListRequest{})
	r.ok(err)
	r.equal("[sleep] [sleep infinity]", list.Units[0].Spec.GetProgram().Argv, r.get("a").Spec.GetProgram().Argv)
}

func labels(r rig) {
	r.ok(r.start("b", labelled(map[string]string{"driver": "s3", "volume": "2"})))
	r.ok(r.start("a", labelled(map[string]string{"driver": "s3", "volume": "1"})))
	r.equal("[a b]", r.list(map[string]string{"driver": "s3"}))
	r.equal("[b]", r.list(map[string]string{"driver": "s3", "volume": "2"}))
	r.equal("[]", r.list(map[string]string{"absent": ""}))
	r.ok(r.bind("b", r.at("1")))
	for target, want := range map[string]int{r.at("1").Target + "/": 1, r.get("b").Target: 1, r.at("2").Target: 0} {
		found, err := r.Client.List(r.Context(), &pb.ListRequest{Target: target, OmitUsage: true})
		r.ok(err)
		r.equal(fmt.Sprint(want), len(found.Units))
		for _, unit := range found.Units {
			r.equal("b true", unit.Name, unit.Usage == nil)
		}
	}
	r.wantCode(codes.AlreadyExists, "other labels", r.start("a", labelled(map[string]string{"driver": "s3"})))
}

func secrets(r rig) {
	with := func(secrets map[string][]byte) change {
		return func(q *pb.StartRequest) {
			q.Secrets, q.Spec.GetProgram().SecretEnv = secrets, map[string]string{"TOKEN": "token"}
		}
	}
	r.wantCode(codes.InvalidArgument, "a start without a needed key", r.start("a", with(nil)))
	r.ok(r.start("a", with(map[string][]byte{"token": []byte("first-value")})))
	started, err := r.Client.Start(r.Context(), r.request("a", with(map[string][]byte{"token": []byte("second-value")})))
	r.ok(err)
	r.ok(r.setSecrets("a", map[string][]byte{"token": []byte("third-value")}))
	// Each invalid request carries a value, so that an error which leaked it would be noticed.
	value := []byte("rejected-value")
	for what, secrets := range map[string]map[string][]byte{
		"without a needed key": {"other": value},
		"a bad key":            {"token": value, "a/b": value},
		"too large":            {"token": bytes.Repeat(value, 64<<10/len(value)+1)},
	} {
		for _, err := range []error{r.setSecrets("a", secrets), r.start("b", with(secrets))} {
			r.wantCode(codes.InvalidArgument, what, err)
			r.equal("false", strings.Contains(fmt.Sprint(err), "-value"))
		}
	}
	// Each reply that shows the unit has the secret's key, but none of its values.
	list, err := r.Client.List(r.Context(), &pb.ListRequest{})
	r.ok(err)
	r.equal("1 map[TOKEN:token]", r.get("a").Run, r.get("a").Spec.GetProgram().SecretEnv)
	for _, reply := range []proto.Message{r.get("a"), list, started} {
		wire, err := proto.Marshal(reply)
		r.ok(err)
		r.equal("true false", bytes.Contains(wire, []byte("token")), bytes.Contains(wire, []byte("-value")))
	}
}

func limits(r rig) {
	r.ok(r.start("a", memory(Budget/2)))
	r.wantCode(codes.ResourceExhausted, "a second unit", r.start("b", memory(Budget/4*3)))
	r.wantCode(codes.ResourceExhausted, "a raise", r.setMemory("a", 2*Budget))
	r.wantCode(codes.InvalidArgument, "too little", r.setMemory("a", 1))
	r.ok(r.setMemory("a", Budget/4))
	r.ok(r.start("a", memory(Budget/2)))
	unit := r.get("a")
	r.equal("256 256 512 1", unit.Resources.GetMemoryRequestBytes()>>20, unit.Resources.GetMemoryLimitBytes()>>20,
		unit.Spec.Resources.GetMemoryLimitBytes()>>20, unit.Run)

	r.ok(r.start("b"))
	info, err := r.Client.Info(r.Context(), &pb.InfoRequest{})
	r.ok(err)
	r.equal("2 264 1024 2048 root", info.Units, info.MemoryRequestedBytes>>20, info.MemoryBudgetBytes>>20,
		info.Defaults.GetMemoryLimitBytes()>>20, info.Owner)
	r.equal("760 2", info.MemoryLeftBytes>>20, info.MaxUnits-info.UnitsLeft)
}

func restart(r rig) {
	r.ok(r.start("a"))
	r.ok(r.bind("a", r.at("1")))
	r.Crash("a")
	unit := r.get("a")
	r.equal("STATE_RESTARTING REASON_SIGNALLED", unit.State, unit.LastEnding.GetReason())
	r.wantCode(codes.Unavailable, "Bind", r.bind("a", r.at("2")))
	r.wantCode(codes.Unavailable, "Stats", r.stats("a"))
	r.Recover("a")
	unit = r.get("a")
	r.equal("STATE_READY 2 1", unit.State, unit.Run, len(unit.Binds))
	r.ok(r.stats("a"))
}

func failure(r rig) {
	once := restartMode(pb.RestartMode_RESTART_MODE_NO)
	r.ok(r.start("a", once))
	r.ok(r.bind("a", r.at("1")))
	r.Crash("a")
	r.equal("STATE_FAILED", r.get("a").State)
	r.wantCode(codes.FailedPrecondition, "Bind", r.bind("a", r.at("2")))
	r.wantCode(codes.FailedPrecondition, "SetLimits", r.setMemory("a", 64<<20))
	r.wantCode(codes.Unavailable, "Stats", r.stats("a"))
	r.Recover("a")
	r.ok(r.start("a", once))
	unit := r.get("a")
	r.equal("STATE_READY 1", unit.State, len(unit.Binds))
	r.Crash("a")
	r.equal("STOP_OUTCOME_CLEAN", r.stop("a"))
}

// reviveWithChangedSpec covers what a driver relies on: a daemon that ran out of memory comes back with a higher
// limit, and its pods keep their binds.
func reviveWithChangedSpec(r rig) {
	once := restartMode(pb.RestartMode_RESTART_MODE_NO)
	r.ok(r.start("a", once, memory(64<<20)))
	r.ok(r.bind("a", r.at("1")))
	r.Crash("a")
	r.Recover("a")
	r.ok(r.start("a", once, memory(128<<20)))
	unit := r.get("a")
	r.equal("STATE_READY 2 1 128", unit.State, unit.Run, len(unit.Binds), unit.Resources.GetMemoryLimitBytes()>>20)

	// With another target, the start replaces the failed unit.
	r.Crash("a")
	r.Recover("a")
	r.ok(r.start("a", once, on(r.at("own").Target)))
	unit = r.get("a")
	r.equal("STATE_READY 1 0", unit.State, unit.Run, len(unit.Binds))
}

func restartNeedsProgram(r rig) {
	r.wantCode(codes.InvalidArgument, "ON_FAILURE", r.start("a", tmpfs, restartMode(pb.RestartMode_RESTART_MODE_ON_FAILURE)))
	r.ok(r.start("b", tmpfs, on(r.at("own").Target)))
	r.Crash("b")
	// The subjects lose the mount in different ways, so the state may be either one.
	if state := r.get("b").State; state != pb.State_STATE_FAILED && state != pb.State_STATE_EXITED {
		r.Errorf("got %v, want a unit that has ended", state)
	}
	r.wantCode(codes.FailedPrecondition, "Bind", r.bind("b", r.at("1")))
}

func secretsNeedProgram(r rig) {
	secrets := map[string][]byte{"token": []byte("value")}
	r.wantCode(codes.InvalidArgument, "Start", r.start("a", tmpfs, func(q *pb.StartRequest) { q.Secrets = secrets }))
	r.ok(r.start("a", tmpfs))
	r.wantCode(codes.InvalidArgument, "SetSecrets", r.setSecrets("a", secrets))
	r.ok(r.setSecrets("a", nil))
}

func missedFlush(r rig) {
	r.ok(r.start("a", sharedAt(r.at("1")), func(q *pb.StartRequest) {
		q.Spec.Stop.FlushArgv, q.Spec.Stop.Grace = []string{"true"}, durationpb.New(3*time.Second)
	}))
	r.Crash("a")
	r.equal("STOP_OUTCOME_FORCED []", r.unbind("1").GetOutcome(), r.list(nil))
}

func plannedRestart(r rig) {
	keeps := func(q *pb.StartRequest) {
		q.Spec.Restart = &pb.RestartPolicy{KeepOpenFiles: durationpb.New(time.Minute)}
	}
	restart := func(request *pb.RestartRequest) error { return errorOf(r.Client.Restart(r.Context(), request)) }
	r.ok(r.start("a", keeps))
	reply, err := r.Client.Restart(r.Context(), &pb.RestartRequest{Name: "a"})
	r.ok(err)
	r.equal("STATE_READY 2 true STOP_OUTCOME_CLEAN", reply.Unit.State, reply.Unit.Run, reply.Unit.LastPause.GetPlanned(), reply.StopResult.GetOutcome())
	r.ok(r.start("a", keeps))

	r.wantCode(codes.InvalidArgument, "keeping the files of a tmpfs", r.start("b", tmpfs, keeps))
	r.ok(r.start("b", tmpfs))
	r.wantCode(codes.InvalidArgument, "a restart of a tmpfs", restart(&pb.RestartRequest{Name: "b"}))
	r.wantCode(codes.NotFound, "a restart of nothing", restart(&pb.RestartRequest{Name: "c"}))
}
