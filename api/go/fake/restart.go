// The planned restart. The fake has no open files, so it never waits.

package fake

import (
	"cmp"
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "mountwarden.invalid/api/mountwardenv1"
)

func (s *server) Restart(_ context.Context, request *pb.RestartRequest) (*pb.RestartResponse, error) {
	u, err := s.units.find(request.Name)
	switch {
	case err != nil:
		return nil, err
	case !hasFuseDaemon(u.Spec):
		return nil, invalid("name", u.Name+" has no FUSE daemon that the agent can start")
	case request.Runtime != "" && u.RuntimeDigest == "":
		return nil, invalid("runtime", u.Name+" runs on the host, and cannot move into a runtime")
	case u.hasEnded():
		return nil, status.Errorf(codes.FailedPrecondition, "%s has ended; start it", u.Name)
	case request.Runtime != "" && s.runtimes[request.Runtime] == "":
		return nil, status.Errorf(codes.FailedPrecondition, "there is no runtime %s; import it", request.Runtime)
	}
	if err := u.checkAnswers(); err != nil {
		return nil, err
	}
	u.Spec = proto.CloneOf(u.Spec)
	program := u.Spec.GetProgram()
	if len(request.Argv) > 0 {
		program.Argv = request.Argv
	}
	program.Runtime = cmp.Or(request.Runtime, program.Runtime)
	u.RuntimeDigest = cmp.Or(s.runtimes[program.Runtime], u.RuntimeDigest)
	u.LastEnding = nil
	u.LastPause = &pb.Pause{Planned: true, Message: "paused for 0.00 s; open files: 0 kept, 0 broken", Time: timestamppb.Now()}
	u.run()
	return &pb.RestartResponse{Unit: u.redacted(), StopResult: &pb.StopResult{Outcome: pb.StopOutcome_STOP_OUTCOME_CLEAN}}, nil
}
