AWSTemplateFormatVersion: "2010-09-09"
Description: s3unpack expands the archives that arrive in an existing S3 bucket.

Metadata:
  cfn-lint:
    config:
      ignore_checks:
        - W1030 # Subnets and SecurityGroups are empty only when no resource uses them.
        - W3002 # `aws cloudformation package` or `sam deploy` uploads the local zip.

Parameters:
  SourceBucket:
    Type: String
    Description: The bucket that archives are uploaded to. It must send its events to EventBridge.
    AllowedPattern: "[a-z0-9][a-z0-9.-]+"
  SourcePrefix:
    Type: String
    Description: Expand only objects under this prefix, which is empty or ends in a slash.
    Default: incoming/
    # The final slash makes the event rule and the policy match complete path segments, as s3unpack does.
    # Events may encode characters outside this pattern, and the rule would then never match.
    AllowedPattern: "([A-Za-z0-9_.-]+/)*"
  DestBucket:
    Type: String
    Description: The bucket to write to. It may be the source bucket.
    AllowedPattern: "[a-z0-9][a-z0-9.-]+"
  DestPrefix:
    Type: String
    Description: Write under this prefix, which is empty or ends in a slash.
    Default: expanded/
    AllowedPattern: "([A-Za-z0-9_.=-]+/)*"

  Include:
    Type: String
    Description: Extract only members whose path matches this glob, such as *.{csv,json}.
    Default: ""
  KeyTemplate:
    Type: String
    Description: Name outputs by this template, such as {date}/{archive}/{path}.
    Default: ""
  Nested:
    Type: Number
    Description: Expand archives inside archives, up to this depth.
    Default: 0
    MinValue: 0
    MaxValue: 8
  DeleteSource:
    Type: String
    Description: Delete each archive after all of its members are verified at the destination.
    Default: "false"
    AllowedValues: ["true", "false"]
  PasswordSecretArn:
    Type: String
    Description: The Secrets Manager secret that contains the password of encrypted archives.
    Default: ""
  SourceKeyArn:
    Type: String
    Description: The KMS key that encrypts the archives.
    Default: ""
  DestKeyArn:
    Type: String
    Description: The KMS key to encrypt outputs with.
    Default: ""
  NotifyTopicArn:
    Type: String
    Description: An SNS topic that receives a notification for each finished or failed archive.
    Default: ""
  AlarmTopicArn:
    Type: String
    Description: An SNS topic that is notified when the alarm enters the ALARM state.
    Default: ""

  To:
    Type: String
    Description: Write members in this format. For parquet, build the package and the image with the feature `tables`.
    Default: ""
    AllowedValues: ["", gzip, zstd, jsonl, parquet]
  SplitSize:
    Type: String
    Description: Split text members into files of this size, such as 200MiB.
    Default: ""
  Table:
    Type: String
    Description: Add the Parquet files to this Glue table, such as shop.orders, shop.{stem} or {2}.{-2}.
    Default: ""
  TableDatabases:
    Type: String
    Description: With Table or PollTable, the Glue databases that may be created and changed, such as shop or raw_*.
    Default: ""
    AllowedPattern: "[a-z0-9_*-]*"
  Schema:
    Type: String
    Description: For Parquet, the types of some columns, such as zip:string,price:decimal(12,2).
    Default: ""
  DateFormat:
    Type: String
    Description: For Parquet, an additional date format, such as %m/%d/%Y.
    Default: ""
  Flatten:
    Type: String
    Description: For Parquet, convert nested JSON objects to columns.
    Default: "false"
    AllowedValues: ["true", "false"]
  Delimiter:
    Type: String
    Description: The CSV field delimiter, if it is not detected.
    Default: ""
  Encoding:
    Type: String
    Description: The encoding of CSV and JSON that is not UTF-8, such as windows-1252.
    Default: ""
  SkipRows:
    Type: Number
    Description: Skip this many lines above a CSV's header.
    Default: 0
    MinValue: 0

  Architecture:
    Type: String
    Description: The CPU architecture that the package and the image were built for.
    Default: x86_64
    AllowedValues: [x86_64, arm64]
  MemorySize:
    Type: Number
    Description: The function's memory in MB. Lambda allocates one vCPU per 1,769 MB.
    Default: 1769
    MinValue: 128
    MaxValue: 10240
  MaxConcurrency:
    Type: Number
    Description: The maximum number of concurrent invocations from the queue.
    Default: 20
    MinValue: 2
    MaxValue: 1000

  Image:
    Type: String
    Description: The container image. With it, the function submits long jobs to AWS Batch on Fargate.
    Default: ""
  Workers:
    Type: Number
    Description: With Image, this many ECS workers read the queue instead of the function.
    Default: 0
    MinValue: 0
  Subnets:
    Type: CommaDelimitedList
    Description: With Image, the containers' subnets.
    Default: ""
  SecurityGroups:
    Type: CommaDelimitedList
    Description: With Image, the containers' security groups. They need only outbound HTTPS.
    Default: ""
  AssignPublicIp:
    Type: String
    Description: ENABLED for public subnets, which have no NAT gateway.
    Default: DISABLED
    AllowedValues: [ENABLED, DISABLED]

  PollUrl:
    Type: String
    Description: Fetch this URL on a schedule. It is stored in plaintext, so it must not contain a secret.
    Default: ""
    AllowedPattern: '(https?://[^"\\\s]+)?'
  PollSchedule:
    Type: String
    Description: The schedule expression for PollUrl.
    Default: rate(5 minutes)
  PollKeyTemplate:
    Type: String
    Description: The key of each response, below DestPrefix.
    Default: polled/{date}/{time}-{path}
  PollHeaderSecretArn:
    Type: String
    Description: 'A Secrets Manager secret with headers to send to that server, as lines of "Name: value".'
    Default: ""
  PollTo:
    Type: String
    Description: Convert a JSON response to JSON Lines or to flattened Parquet.
    Default: ""
    AllowedValues: ["", jsonl, parquet]
  PollRecords:
    Type: String
    Description: With PollTo, the key of the response's array of records, such as data.items.
    Default: ""
  PollTable:
    Type: String
    Description: With PollTo parquet, the Glue table that responses are added to.
    Default: ""

  QuerySql:
    Type: String
    Description: An Athena query for the function to run. Build the package with the feature `athena`.
    Default: ""
    MaxLength: 2000 # All of a function's variables share 4 KB.
  QueryDatabase:
    Type: String
    Description: The Glue database that the query may read. The tables' files must be under DestPrefix.
    Default: default
    AllowedPattern: "[a-z0-9_-]+"
  QueryWorkGroup:
    Type: String
    Description: The Athena workgroup that runs the query.
    Default: primary
    AllowedPattern: "[A-Za-z0-9._-]+"
  QueryPrefix:
    Type: String
    Description: The prefix in DestBucket for the query's results, which ends in a slash.
    Default: results/
    AllowedPattern: "([A-Za-z0-9_.=-]+/)+"
  QueryOutput:
    Type: String
    Description: The result's name below that prefix, such as {date}/{time}.csv. Empty if the SQL returns no rows.
    Default: results.csv
  QuerySchedule:
    Type: String
    Description: The schedule expression for the query, such as cron(0 6 * * ? *).
    Default: ""
  QueryAfterArchive:
    Type: String
    Description: Run the query after each archive.
    Default: "false"
    AllowedValues: ["true", "false"]

Rules:
  DestDiffersFromSource:
    RuleCondition: !Equals [!Ref SourceBucket, !Ref DestBucket]
    Assertions:
      - Assert: !Not [!Or [!Equals [!Ref DestPrefix, ""], !Equals [!Ref DestPrefix, !Ref SourcePrefix]]]
        AssertDescription: In one bucket, DestPrefix must not be empty or equal to SourcePrefix.
  QueryRequiresSql:
    RuleCondition: !Or [!Equals [!Ref QueryAfterArchive, "true"], !Not [!Equals [!Ref QuerySchedule, ""]]]
    Assertions:
      - Assert: !Not [!Equals [!Ref QuerySql, ""]]
        AssertDescription: QueryAfterArchive and QuerySchedule require QuerySql.
  QueryAfterArchiveExcludesImage:
    RuleCondition: !Equals [!Ref QueryAfterArchive, "true"]
    Assertions:
      - Assert: !Equals [!Ref Image, ""]
        AssertDescription: A container does not run the query after an archive. With Image, use QuerySchedule.
  TablesRequireDatabases:
    RuleCondition: !Or [!Not [!Equals [!Ref Table, ""]], !Not [!Equals [!Ref PollTable, ""]]]
    Assertions:
      - Assert: !Not [!Equals [!Ref TableDatabases, ""]]
        AssertDescription: Table and PollTable require TableDatabases.
  ImageRequiresNetwork:
    RuleCondition: !Not [!Equals [!Ref Image, ""]]
    Assertions:
      - Assert: !Not [!Or [!Contains [!Ref Subnets, ""], !Contains [!Ref SecurityGroups, ""]]]
        AssertDescription: Image requires Subnets and SecurityGroups.
  WorkersRequireImage:
    RuleCondition: !Not [!Equals [!Ref Workers, "0"]]
    Assertions:
      - Assert: !Not [!Equals [!Ref Image, ""]]
        AssertDescription: Workers requires Image.

Conditions:
  HasSourcePrefix: !Not [!Equals [!Ref SourcePrefix, ""]]
  DeletesSource: !Equals [!Ref DeleteSource, "true"]
  HasPassword: !Not [!Equals [!Ref PasswordSecretArn, ""]]
  HasSourceKey: !Not [!Equals [!Ref SourceKeyArn, ""]]
  HasDestKey: !Not [!Equals [!Ref DestKeyArn, ""]]
  HasNotifyTopic: !Not [!Equals [!Ref NotifyTopicArn, ""]]
  HasTables: !Not [!Equals [!Ref TableDatabases, ""]]
  HasAlarmTopic: !Not [!Equals [!Ref AlarmTopicArn, ""]]
  IsArm: !Equals [!Ref Architecture, arm64]
  HasImage: !Not [!Equals [!Ref Image, ""]]
  HasWorkers: !And [!Condition HasImage, !Not [!Equals [!Ref Workers, "0"]]]
  HasPollUrl: !Not [!Equals [!Ref PollUrl, ""]]
  PollsToParquet: !Equals [!Ref PollTo, parquet]
  HasPollHeaders: !Not [!Equals [!Ref PollHeaderSecretArn, ""]]
  HasQuery: !Not [!Equals [!Ref QuerySql, ""]]
  HasQueryOutput: !Not [!Equals [!Ref QueryOutput, ""]]
  HasQuerySchedule: !Not [!Equals [!Ref QuerySchedule, ""]]

Resources:
  # Event delivery from the bucket to the queue. Changing a logical ID replaces its resource in existing stacks.

  Trigger:
    Type: AWS::Events::Rule
    Properties:
      EventPattern:
        source: [aws.s3]
        # After a deletion, DEST follows the current version, and a paused job of the deleted object is cleaned up.
        detail-type: [Object Created, Object Deleted]
        detail:
          bucket:
            name: [!Ref SourceBucket]
          object: !If [HasSourcePrefix, {key: [prefix: !Ref SourcePrefix]}, !Ref AWS::NoValue]
      Targets:
        - Id: queue
          Arn: !GetAtt Queue.Arn
          DeadLetterConfig:
            Arn: !GetAtt FailedJobs.Arn

  Queue:
    Type: AWS::SQS::Queue
    Properties:
      SqsManagedSseEnabled: true
      MessageRetentionPeriod: 604800
      # Six times the function's timeout, as AWS recommends.
      VisibilityTimeout: 5400
      RedrivePolicy:
        deadLetterTargetArn: !GetAtt DeadLetters.Arn
        maxReceiveCount: 5

  DeadLetters:
    Type: AWS::SQS::Queue
    Properties:
      SqsManagedSseEnabled: true
      MessageRetentionPeriod: 1209600

  # Failed continuations and Batch jobs. They are separate from DeadLetters because SQS cannot redrive them.
  FailedJobs:
    Type: AWS::SQS::Queue
    Properties:
      SqsManagedSseEnabled: true
      MessageRetentionPeriod: 1209600

  QueueSenders:
    Type: AWS::SQS::QueueInlinePolicy
    Properties:
      Queue: !Ref Queue
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: events.amazonaws.com}
            Action: sqs:SendMessage
            Resource: !GetAtt Queue.Arn
            Condition:
              ArnEquals: {aws:SourceArn: !GetAtt Trigger.Arn}
          # For a bucket that notifies the queue directly, instead of through EventBridge.
          - Effect: Allow
            Principal: {Service: s3.amazonaws.com}
            Action: sqs:SendMessage
            Resource: !GetAtt Queue.Arn
            Condition:
              ArnEquals: {aws:SourceArn: !Sub "arn:${AWS::Partition}:s3:::${SourceBucket}"}
              StringEquals: {aws:SourceAccount: !Ref AWS::AccountId}

  FailedJobsSenders:
    Type: AWS::SQS::QueueInlinePolicy
    Properties:
      Queue: !Ref FailedJobs
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: events.amazonaws.com}
            Action: sqs:SendMessage
            Resource: !GetAtt FailedJobs.Arn
            Condition:
              ArnEquals:
                aws:SourceArn:
                  - !GetAtt Trigger.Arn
                  - !If [HasImage, !GetAtt BatchFailures.Arn, !Ref AWS::NoValue]

  Alarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: An archive was not expanded. See the stack's DeadLetters and FailedJobs queues and its log.
      AlarmActions: !If [HasAlarmTopic, [!Ref AlarmTopicArn], !Ref AWS::NoValue]
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      EvaluationPeriods: 1
      TreatMissingData: notBreaching
      Metrics:
        - Id: total
          Expression: FILL(dead_letters, 0) + FILL(failed_jobs, 0) + FILL(failed_attempts, 0)
        - Id: dead_letters
          ReturnData: false
          MetricStat:
            Stat: Maximum
            Period: 300
            Metric:
              Namespace: AWS/SQS
              MetricName: ApproximateNumberOfMessagesVisible
              Dimensions: [{Name: QueueName, Value: !GetAtt DeadLetters.QueueName}]
        - Id: failed_jobs
          ReturnData: false
          MetricStat:
            Stat: Maximum
            Period: 300
            Metric:
              Namespace: AWS/SQS
              MetricName: ApproximateNumberOfMessagesVisible
              Dimensions: [{Name: QueueName, Value: !GetAtt FailedJobs.QueueName}]
        # A message takes hours to reach DeadLetters, so the first failed attempt also triggers the alarm.
        - Id: failed_attempts
          ReturnData: false
          MetricStat:
            Stat: Sum
            Period: 300
            Metric:
              Namespace: s3unpack
              MetricName: Failures
              Dimensions: [{Name: FunctionName, Value: !Ref Function}]

  # Permissions

  ReadSource:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          # A noncurrent version is read if the key template has a time, because each version then has distinct keys.
          - Effect: Allow
            Action: [s3:GetObject, s3:GetObjectVersion, !If [DeletesSource, s3:DeleteObject, !Ref AWS::NoValue]]
            Resource: !Sub arn:${AWS::Partition}:s3:::${SourceBucket}/${SourcePrefix}*
          # Lists a prefix. Without it, S3 also responds with 403 instead of 404 for a deleted object.
          - Effect: Allow
            Action: s3:ListBucket
            Resource: !Sub arn:${AWS::Partition}:s3:::${SourceBucket}
          - !If
            - HasSourceKey
            - Effect: Allow
              Action: kms:Decrypt
              Resource: !Ref SourceKeyArn
              Condition:
                StringLike: {kms:ViaService: s3.*.amazonaws.com}
            - !Ref AWS::NoValue
          - !If
            - HasPassword
            - {Effect: Allow, Action: secretsmanager:GetSecretValue, Resource: !Ref PasswordSecretArn}
            - !Ref AWS::NoValue

  WriteDest:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          # s3:GetObject reads the state, and verifies outputs before a source is deleted.
          # s3:DeleteObject removes checkpoints, and rolls back the outputs of a corrupt tar.
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: !Sub arn:${AWS::Partition}:s3:::${DestBucket}/${DestPrefix}*
          # The outputs and the state prefix are both listed.
          - Effect: Allow
            Action: [s3:ListBucket, s3:ListBucketMultipartUploads]
            Resource: !Sub arn:${AWS::Partition}:s3:::${DestBucket}
          - !If
            - HasDestKey
            - Effect: Allow
              Action: [kms:Decrypt, kms:GenerateDataKey]
              Resource: !Ref DestKeyArn
              Condition:
                StringLike: {kms:ViaService: s3.*.amazonaws.com}
            - !Ref AWS::NoValue
          - !If
            - HasTables
            - Effect: Allow
              Action:
                - glue:CreateDatabase
                - glue:GetTable
                - glue:CreateTable
                - glue:UpdateTable
                - glue:GetPartition
                - glue:CreatePartition
                - glue:UpdatePartition
              Resource:
                - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:catalog
                - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:database/${TableDatabases}
                - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:table/${TableDatabases}/*
            - !Ref AWS::NoValue
          - !If
            - HasNotifyTopic
            - {Effect: Allow, Action: sns:Publish, Resource: !Ref NotifyTopicArn}
            - !Ref AWS::NoValue

  ReadQueue:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [sqs:ReceiveMessage, sqs:DeleteMessage, sqs:ChangeMessageVisibility, sqs:GetQueueAttributes]
            Resource: !GetAtt Queue.Arn

  Report:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [logs:CreateLogStream, logs:PutLogEvents]
            Resource: !GetAtt Log.Arn
          - Effect: Allow
            Action: sqs:SendMessage
            Resource: !GetAtt FailedJobs.Arn

  # The function

  Log:
    Type: AWS::Logs::LogGroup
    Properties:
      RetentionInDays: 30

  FunctionRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: lambda.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns:
        [!Ref ReadSource, !Ref WriteDest, !Ref ReadQueue, !Ref Report, !If [HasQuery, !Ref RunQuery, !Ref AWS::NoValue]]
      Policies:
        - PolicyName: continue
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: lambda:InvokeFunction
                Resource:
                  - !Sub arn:${AWS::Partition}:lambda:${AWS::Region}:${AWS::AccountId}:function:${AWS::StackName}
                  - !Sub arn:${AWS::Partition}:lambda:${AWS::Region}:${AWS::AccountId}:function:${AWS::StackName}:*
              - !If
                - HasImage
                - {Effect: Allow, Action: batch:SubmitJob, Resource: [!Ref BatchQueue, !Ref BatchJob]}
                - !Ref AWS::NoValue

  Function:
    Type: AWS::Lambda::Function
    Properties:
      FunctionName: !Ref AWS::StackName
      Code: ../target/s3unpack-lambda.zip
      Runtime: provided.al2023
      Handler: bootstrap
      Architectures: [!Ref Architecture]
      MemorySize: !Ref MemorySize
      Timeout: 900
      # Loop detection would end a chain of continuations after 16 invocations. S3UNPACK_MAX_HOPS limits it instead.
      RecursiveLoop: Allow
      Role: !GetAtt FunctionRole.Arn
      LoggingConfig: {LogGroup: !Ref Log}
      # Any option of `s3unpack expand` can be added here, and to WorkerTask. Batch jobs inherit these variables.
      Environment:
        Variables:
          S3UNPACK_DEST: !Sub s3://${DestBucket}/${DestPrefix}
          S3UNPACK_SOURCE_PREFIX: !Ref SourcePrefix
          S3UNPACK_INCLUDE: !Ref Include
          S3UNPACK_KEY_TEMPLATE: !Ref KeyTemplate
          S3UNPACK_NESTED: !Ref Nested
          S3UNPACK_TO: !Ref To
          S3UNPACK_SPLIT_SIZE: !Ref SplitSize
          S3UNPACK_TABLE: !Ref Table
          S3UNPACK_SCHEMA: !Ref Schema
          S3UNPACK_DATE_FORMAT: !Ref DateFormat
          S3UNPACK_FLATTEN: !Ref Flatten
          S3UNPACK_DELIMITER: !Ref Delimiter
          S3UNPACK_ENCODING: !Ref Encoding
          S3UNPACK_SKIP_ROWS: !Ref SkipRows
          S3UNPACK_DELETE_SOURCE: !Ref DeleteSource
          S3UNPACK_PASSWORD_SECRET: !Ref PasswordSecretArn
          S3UNPACK_SSE_KMS_KEY_ID: !Ref DestKeyArn
          S3UNPACK_NOTIFY: !Ref NotifyTopicArn
          S3UNPACK_BATCH_JOB_QUEUE: !If [HasImage, !Ref BatchQueue, ""]
          S3UNPACK_BATCH_JOB_DEFINITION: !If [HasImage, !Ref BatchJob, ""]
          S3UNPACK_SQL: !Ref QuerySql
          S3UNPACK_DATABASE: !Ref QueryDatabase
          S3UNPACK_WORKGROUP: !Ref QueryWorkGroup
          S3UNPACK_RESULT_LOCATION: !Sub s3://${DestBucket}/${DestPrefix}_s3unpack/athena/
          S3UNPACK_RESULT_KMS_KEY: !Ref DestKeyArn
          S3UNPACK_OUTPUT: !If [HasQueryOutput, !Sub "s3://${DestBucket}/${QueryPrefix}${QueryOutput}", ""]
          S3UNPACK_QUERY_AFTER_ARCHIVE: !Ref QueryAfterArchive

  FunctionFailures:
    Type: AWS::Lambda::EventInvokeConfig
    Properties:
      FunctionName: !Ref Function
      Qualifier: $LATEST
      DestinationConfig:
        OnFailure: {Destination: !GetAtt FailedJobs.Arn}

  FunctionEvents:
    Type: AWS::Lambda::EventSourceMapping
    DependsOn: FunctionFailures
    Properties:
      FunctionName: !Ref Function
      EventSourceArn: !GetAtt Queue.Arn
      Enabled: !If [HasWorkers, false, true]
      # Each invocation has its own network link, so one archive per invocation is fastest.
      BatchSize: 1
      FunctionResponseTypes: [ReportBatchItemFailures]
      ScalingConfig: {MaximumConcurrency: !Ref MaxConcurrency}

  # Containers, with Image

  LaunchRole:
    Type: AWS::IAM::Role
    Condition: HasImage
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ecs-tasks.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns: [!Sub "arn:${AWS::Partition}:iam::aws:policy/service-role/AmazonECSTaskExecutionRolePolicy"]

  ContainerRole:
    Type: AWS::IAM::Role
    Condition: HasImage
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ecs-tasks.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns: [!Ref ReadSource, !Ref WriteDest, !If [HasWorkers, !Ref ReadQueue, !Ref AWS::NoValue]]

  BatchCompute:
    Type: AWS::Batch::ComputeEnvironment
    Condition: HasImage
    Properties:
      Type: MANAGED
      ComputeResources: {Type: FARGATE, MaxvCpus: 64, Subnets: !Ref Subnets, SecurityGroupIds: !Ref SecurityGroups}

  BatchQueue:
    Type: AWS::Batch::JobQueue
    Condition: HasImage
    Properties:
      Priority: 1
      ComputeEnvironmentOrder: [{Order: 1, ComputeEnvironment: !Ref BatchCompute}]

  BatchJob:
    Type: AWS::Batch::JobDefinition
    Condition: HasImage
    Properties:
      Type: container
      PlatformCapabilities: [FARGATE]
      # Any other exit, such as a stop at a checkpoint or a lost host, is retried and resumes.
      RetryStrategy:
        Attempts: 10
        EvaluateOnExit: [{OnExitCode: "1", Action: EXIT}, {OnExitCode: "2", Action: EXIT}]
      ContainerProperties:
        Image: !Ref Image
        ResourceRequirements: [{Type: VCPU, Value: "2"}, {Type: MEMORY, Value: "4096"}]
        RuntimePlatform: {CpuArchitecture: !If [IsArm, ARM64, X86_64], OperatingSystemFamily: LINUX}
        NetworkConfiguration: {AssignPublicIp: !Ref AssignPublicIp}
        ExecutionRoleArn: !GetAtt LaunchRole.Arn
        JobRoleArn: !GetAtt ContainerRole.Arn
        ReadonlyRootFilesystem: true
        LogConfiguration:
          LogDriver: awslogs
          Options: {awslogs-group: !Ref Log, awslogs-stream-prefix: batch}

  BatchFailures:
    Type: AWS::Events::Rule
    Condition: HasImage
    Properties:
      EventPattern:
        source: [aws.batch]
        detail-type: [Batch Job State Change]
        detail:
          status: [FAILED]
          jobQueue: [!Ref BatchQueue]
      Targets: [{Id: failed, Arn: !GetAtt FailedJobs.Arn}]

  WorkerCluster:
    Type: AWS::ECS::Cluster
    Condition: HasWorkers

  WorkerTask:
    Type: AWS::ECS::TaskDefinition
    Condition: HasWorkers
    Properties:
      RequiresCompatibilities: [FARGATE]
      NetworkMode: awsvpc
      Cpu: "2048"
      Memory: "4096"
      RuntimePlatform: {CpuArchitecture: !If [IsArm, ARM64, X86_64], OperatingSystemFamily: LINUX}
      ExecutionRoleArn: !GetAtt LaunchRole.Arn
      TaskRoleArn: !GetAtt ContainerRole.Arn
      ContainerDefinitions:
        - Name: worker
          Image: !Ref Image
          Command: [worker]
          ReadonlyRootFilesystem: true
          Environment:
            - {Name: S3UNPACK_QUEUE, Value: !Ref Queue}
            - {Name: S3UNPACK_DEST, Value: !Sub "s3://${DestBucket}/${DestPrefix}"}
            - {Name: S3UNPACK_SOURCE_PREFIX, Value: !Ref SourcePrefix}
            - {Name: S3UNPACK_INCLUDE, Value: !Ref Include}
            - {Name: S3UNPACK_KEY_TEMPLATE, Value: !Ref KeyTemplate}
            - {Name: S3UNPACK_NESTED, Value: !Ref Nested}
            - {Name: S3UNPACK_TO, Value: !Ref To}
            - {Name: S3UNPACK_SPLIT_SIZE, Value: !Ref SplitSize}
            - {Name: S3UNPACK_TABLE, Value: !Ref Table}
            - {Name: S3UNPACK_SCHEMA, Value: !Ref Schema}
            - {Name: S3UNPACK_DATE_FORMAT, Value: !Ref DateFormat}
            - {Name: S3UNPACK_FLATTEN, Value: !Ref Flatten}
            - {Name: S3UNPACK_DELIMITER, Value: !Ref Delimiter}
            - {Name: S3UNPACK_ENCODING, Value: !Ref Encoding}
            - {Name: S3UNPACK_SKIP_ROWS, Value: !Ref SkipRows}
            - {Name: S3UNPACK_DELETE_SOURCE, Value: !Ref DeleteSource}
            - {Name: S3UNPACK_PASSWORD_SECRET, Value: !Ref PasswordSecretArn}
            - {Name: S3UNPACK_SSE_KMS_KEY_ID, Value: !Ref DestKeyArn}
            - {Name: S3UNPACK_NOTIFY, Value: !Ref NotifyTopicArn}
          LogConfiguration:
            LogDriver: awslogs
            Options: {awslogs-group: !Ref Log, awslogs-region: !Ref AWS::Region, awslogs-stream-prefix: worker}

  WorkerService:
    Type: AWS::ECS::Service
    Condition: HasWorkers
    Properties:
      Cluster: !Ref WorkerCluster
      TaskDefinition: !Ref WorkerTask
      LaunchType: FARGATE
      DesiredCount: !Ref Workers
      DeploymentConfiguration:
        DeploymentCircuitBreaker: {Enable: true, Rollback: true}
      NetworkConfiguration:
        AwsvpcConfiguration:
          {Subnets: !Ref Subnets, SecurityGroups: !Ref SecurityGroups, AssignPublicIp: !Ref AssignPublicIp}

  # The schedule, with PollUrl. It uses a separate function, so that its options and its secret do not apply to uploads.

  PollerRole:
    Type: AWS::IAM::Role
    Condition: HasPollUrl
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: lambda.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns: [!Ref WriteDest, !Ref Report]
      Policies:
        - PolicyName: poll
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: lambda:InvokeFunction
                Resource:
                  !Sub arn:${AWS::Partition}:lambda:${AWS::Region}:${AWS::AccountId}:function:${AWS::StackName}-poll
              - !If
                - HasPollHeaders
                - {Effect: Allow, Action: secretsmanager:GetSecretValue, Resource: !Ref PollHeaderSecretArn}
                - !Ref AWS::NoValue

  Poller:
    Type: AWS::Lambda::Function
    Condition: HasPollUrl
    Properties:
      FunctionName: !Sub ${AWS::StackName}-poll
      Code: ../target/s3unpack-lambda.zip
      Runtime: provided.al2023
      Handler: bootstrap
      Architectures: [!Ref Architecture]
      MemorySize: 512
      Timeout: 900
      RecursiveLoop: Allow
      Role: !GetAtt PollerRole.Arn
      LoggingConfig: {LogGroup: !Ref Log}
      Environment:
        Variables:
          S3UNPACK_DEST: !Sub s3://${DestBucket}/${DestPrefix}
          S3UNPACK_COPY_PLAIN: "true"
          S3UNPACK_KEY_TEMPLATE: !Ref PollKeyTemplate
          S3UNPACK_TO: !Ref PollTo
          S3UNPACK_FLATTEN: !If [PollsToParquet, "true", "false"]
          S3UNPACK_RECORDS: !Ref PollRecords
          S3UNPACK_TABLE: !Ref PollTable
          S3UNPACK_HEADER_SECRET: !Ref PollHeaderSecretArn
          S3UNPACK_HEADER_ORIGIN: !Ref PollUrl
          S3UNPACK_SSE_KMS_KEY_ID: !Ref DestKeyArn
          S3UNPACK_NOTIFY: !Ref NotifyTopicArn

  PollerFailures:
    Type: AWS::Lambda::EventInvokeConfig
    Condition: HasPollUrl
    Properties:
      FunctionName: !Ref Poller
      Qualifier: $LATEST
      DestinationConfig:
        OnFailure: {Destination: !GetAtt FailedJobs.Arn}

  ScheduleRole:
    Type: AWS::IAM::Role
    Condition: HasPollUrl
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: scheduler.amazonaws.com}
            Action: sts:AssumeRole
            Condition:
              StringEquals: {aws:SourceAccount: !Ref AWS::AccountId}
      Policies:
        - PolicyName: invoke
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - {Effect: Allow, Action: lambda:InvokeFunction, Resource: !GetAtt Poller.Arn}
              - {Effect: Allow, Action: sqs:SendMessage, Resource: !GetAtt FailedJobs.Arn}

  Schedule:
    Type: AWS::Scheduler::Schedule
    Condition: HasPollUrl
    Properties:
      ScheduleExpression: !Ref PollSchedule
      FlexibleTimeWindow: {Mode: "OFF"}
      Target:
        Arn: !GetAtt Poller.Arn
        RoleArn: !GetAtt ScheduleRole.Arn
        Input: !Sub '{"source": "${PollUrl}", "time": "<aws.scheduler.scheduled-time>"}'
        DeadLetterConfig:
          Arn: !GetAtt FailedJobs.Arn

  # The query, with QuerySql. Athena reads the tables and writes its result files with the function's permissions.

  RunQuery:
    Type: AWS::IAM::ManagedPolicy
    Condition: HasQuery
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [athena:StartQueryExecution, athena:GetQueryExecution, athena:GetQueryResults]
            Resource: !Sub arn:${AWS::Partition}:athena:${AWS::Region}:${AWS::AccountId}:workgroup/${QueryWorkGroup}
          - Effect: Allow
            Action:
              [glue:GetDatabase, glue:GetDatabases, glue:GetTable, glue:GetTables,
               glue:GetPartition, glue:GetPartitions]
            Resource:
              - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:catalog
              - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:database/${QueryDatabase}
              - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:table/${QueryDatabase}/*
          - Effect: Allow
            Action: s3:GetBucketLocation
            Resource: !Sub arn:${AWS::Partition}:s3:::${DestBucket}
          - Effect: Allow
            Action: s3:ListMultipartUploadParts
            Resource: !Sub arn:${AWS::Partition}:s3:::${DestBucket}/${DestPrefix}_s3unpack/athena/*
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:AbortMultipartUpload]
            Resource: !Sub arn:${AWS::Partition}:s3:::${DestBucket}/${QueryPrefix}*
          - !If
            - HasDestKey
            - {Effect: Allow, Action: [kms:Decrypt, kms:GenerateDataKey], Resource: !Ref DestKeyArn}
            - !Ref AWS::NoValue

  QueryTimer:
    Type: AWS::Events::Rule
    Condition: HasQuerySchedule
    Properties:
      ScheduleExpression: !Ref QuerySchedule
      Targets:
        - Id: query
          Arn: !GetAtt Function.Arn
          InputTransformer:
            InputPathsMap: {time: $.time}
            InputTemplate: '{"query": {"time": "<time>"}}'

  QueryTimerMayInvoke:
    Type: AWS::Lambda::Permission
    Condition: HasQuerySchedule
    Properties:
      FunctionName: !Ref Function
      Action: lambda:InvokeFunction
      Principal: events.amazonaws.com
      SourceArn: !GetAtt QueryTimer.Arn

Outputs:
  FunctionName: {Value: !Ref Function}
  QueueUrl: {Value: !Ref Queue}
  QueueArn: {Value: !GetAtt Queue.Arn}
  DeadLettersArn: {Value: !GetAtt DeadLetters.Arn}
  FailedJobsUrl: {Value: !Ref FailedJobs}
  LogGroup: {Value: !Ref Log}
